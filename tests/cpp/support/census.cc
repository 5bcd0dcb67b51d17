#include "support/census.h"

#include <malloc.h>
#include <sys/resource.h>

#include <barrier>
#include <cstring>
#include <fstream>
#include <numeric>
#include <random>

#include "support/layouts.h"

namespace roundel::test {
namespace {

/// One rank's program. Rank r gives r + i for element i.
class TrainingProgram {
 public:
  TrainingProgram(Runtime& runtime, std::barrier<>& everyone, std::int64_t large_bytes)
      : runtime_(runtime), everyone_(everyone), large_bytes_(large_bytes) {}

  void same_order() { reduce_gradients(in_order(), kCensusTensors); }
  /// Each rank has reached a different point of its backward pass when the round begins.
  void staggered() { reduce_gradients(in_order(), 1 + (random_() % kCensusTensors)); }
  void shuffled() {
    std::vector<int> order = in_order();
    std::shuffle(order.begin() + 1, order.end(), random_);
    reduce_gradients(order, 1 + (random_() % kCensusTensors));
  }
  void small() { reduce_one(4, OnNonFinite::ignore); }
  /// Too large for the eager path, so the NaN check needs an exchange of its own.
  void checked() { reduce_one(5000, OnNonFinite::raise); }
  void large() { reduce_one(large_bytes_ / 4, OnNonFinite::ignore); }

 private:
  static std::vector<int> in_order() {
    std::vector<int> order(kCensusTensors);
    std::iota(order.begin(), order.end(), 0);
    return order;
  }

  static Request sum_of(std::span<float> values) {
    return {.operands = {in_place({values.data(), DType::float32, {std::ssize(values)}})},
            .op = ReduceOp::sum};
  }

  /// `first + step * i`, repeating with `kPeriod`. It is fast even without optimisation.
  static std::vector<float> ramp(std::size_t count, int first, int step) {
    std::vector<float> values(count);
    for (int i = 0; i < kPeriod && std::cmp_less(i, count); ++i) {
      values[i] = static_cast<float>(first + (step * i));
    }
    for (std::size_t done = kPeriod; done < count; done *= 2) {
      std::memcpy(&values[done], values.data(), std::min(done, count - done) * sizeof(float));
    }
    return values;
  }

  std::vector<float> inputs(std::size_t count) const { return ramp(count, runtime_.rank(), 1); }

  void verify(std::span<const float> sums) const {
    const int ranks = runtime_.size();
    const std::vector<float> answer = ramp(sums.size(), ranks * (ranks - 1) / 2, ranks);
    EXPECT(std::memcmp(sums.data(), answer.data(), sums.size_bytes()) == 0);
  }

  /// Submits `early` gradients before the first round, and the rest before the second.
  void reduce_gradients(const std::vector<int>& order, std::size_t early) {
    std::vector<float> gradients = inputs(kCensusTensors);
    std::vector<Handle> handles;
    for (const int index : order) {
      Request request = sum_of(std::span(gradients).subspan(index, 1));
      request.name = "layer." + std::to_string(index) + ".weight";
      handles.push_back(runtime_.submit(std::move(request)));
      if (handles.size() == early) handles[0].wait();
    }
    everyone_.arrive_and_wait();
    for (const Handle& handle : handles) handle.wait();
    verify(gradients);
  }

  void reduce_one(std::size_t count, OnNonFinite check) {
    std::vector<float> values = inputs(count);
    Request request = sum_of(values);
    request.on_non_finite = check;
    runtime_.run(std::move(request));
    verify(values);
  }

  /// Small enough to keep the sums exact, and prime so that a misplaced chunk is detected.
  static constexpr int kPeriod = 1021;

  Runtime& runtime_;
  std::barrier<>& everyone_;
  std::int64_t large_bytes_;
  std::mt19937 random_{static_cast<std::uint32_t>(runtime_.rank())};
};

constexpr std::array<std::pair<std::string_view, void (TrainingProgram::*)()>, 7> kTrainingSteps{
    {{"first", &TrainingProgram::same_order},
     {"same order", &TrainingProgram::same_order},
     {"staggered", &TrainingProgram::staggered},
     {"shuffled", &TrainingProgram::shuffled},
     {"small", &TrainingProgram::small},
     {"checked", &TrainingProgram::checked},
     {"large", &TrainingProgram::large}}};

std::int64_t private_bytes() {
  malloc_trim(0);
  std::int64_t size = 0;
  std::int64_t resident = 0;
  std::int64_t shared = 0;
  std::ifstream("/proc/self/statm") >> size >> resident >> shared;
  return (resident - shared) * sysconf(_SC_PAGESIZE);
}

void raise_to(Usage& highest, const Usage& usage) {
  for (const auto count : {&Usage::messages, &Usage::bytes_out, &Usage::bytes_in}) {
    highest.*count = std::max(highest.*count, usage.*count);
  }
}

MeteredNetwork::Reading highest_reading(MeteredNetwork& network, int ranks) {
  MeteredNetwork::Reading highest;
  for (int rank = 0; rank < ranks; ++rank) {
    const MeteredNetwork::Reading reading = network.read_meter(rank);
    raise_to(highest.negotiation, reading.negotiation);
    raise_to(highest.data, reading.data);
    highest.streams = std::max(highest.streams, reading.streams);
  }
  return highest;
}

/// A rank needs about a dozen descriptors.
void allow_all_descriptors() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

void take_census(const CensusOptions& options, const std::function<void(const StepCost&)>& report) {
  allow_all_descriptors();
  const int ranks = options.hosts * options.ranks_per_host;
  MeteredNetwork network(ranks);
  JobOptions job{.ranks = ranks,
                 .fabric = [&](int rank) { return network.fabric(rank); },
                 .has_heartbeats = false,
                 .time_limit = Seconds(120 + (2 * ranks))};
  job.settings = {kLongBatchDelay, {"ROUNDEL_PEER_TIMEOUT", "0"}, {"ROUNDEL_LOG_LEVEL", "error"}};
  job.rank_settings = [&](int rank) {
    return SettingValues{{"ROUNDEL_HOST_ID", std::to_string(rank / options.ranks_per_host)}};
  };
  std::barrier<> everyone(ranks);
  const std::int64_t bytes_before = private_bytes();
  run_job(job, [&](Runtime& runtime) {
    TrainingProgram program(runtime, everyone, options.large_bytes);
    for (const auto& [name, step] : kTrainingSteps) {
      everyone.arrive_and_wait();
      const std::int64_t rounds_before = runtime.stats().rounds;
      (program.*step)();
      everyone.arrive_and_wait();
      if (runtime.rank() != 0) continue;
      report({name, runtime.stats().rounds - rounds_before, highest_reading(network, ranks),
              (private_bytes() - bytes_before) / ranks});
    }
  });
}

}  // namespace roundel::test

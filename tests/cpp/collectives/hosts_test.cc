// Collectives across hosts, for layouts that the other tests do not reach.
#include <cstring>
#include <random>

#include "collectives/algorithm_table.h"
#include "collectives/hierarchical/segments.h"
#include "support/catch.h"
#include "support/exercise.h"
#include "support/layouts.h"
#include "support/network.h"

namespace roundel::test {
namespace {

const SettingValues::value_type kTinyChunks{"ROUNDEL_CHUNK_BYTES", "4K"};

TEST_CASE("In its tree steps, each host gets every other host's data exactly once") {
  for (int hosts = 1; hosts <= 70; ++hosts) {
    std::multiset<std::pair<int, int>> sent;
    std::multiset<std::pair<int, int>> received;
    for (int host = 0; host < hosts; ++host) {
      const std::vector<TreeStep> steps = tree_steps_of(host, hosts);
      REQUIRE(std::ssize(steps) <= std::ceil(std::log2(hosts)));
      int known = 1;
      for (const TreeStep& step : steps) {
        REQUIRE((step.own.size() == known && step.to.size() <= 2));
        known += step.other.size();
        received.emplace(step.from, host);
        for (const int to : step.to) sent.emplace(host, to);
      }
      REQUIRE(known == hosts);
    }
    REQUIRE(sent == received);
  }
}

TEST_CASE("In halving, sends match receives, and they cover each new segment") {
  constexpr std::int64_t kCount = 10007;
  const auto of = [](const Segment& segment) { return segment.of(kCount, 16); };
  for (int hosts = 2; hosts <= 70; ++hosts) {
    std::multiset<std::tuple<int, int, std::int64_t, std::int64_t>> sent;
    auto received = sent;
    std::int64_t owned = 0;
    bool is_sound = true;
    for (int host = 0; host < hosts; ++host) {
      const std::vector<HalvingStep> levels = halving_steps_of(host, hosts);
      for (const auto& [step, self, neighbours] : levels) {
        std::int64_t given = 0;
        std::int64_t got = 0;
        for (const HostSegments& other : neighbours) {
          const Interval out = of(self.before) & of(other.after);
          const Interval in = of(self.after) & of(other.before);
          sent.emplace(host, other.host, out.first, out.end);
          received.emplace(other.host, host, in.first, in.end);
          given += out.size();
          got += in.size();
        }
        const std::int64_t kept = of(self.after).size();
        is_sound &= got == kept && given == of(self.before).size() - kept;
      }
      owned += of(levels.back().self.after).size();
    }
    CAPTURE(hosts);
    REQUIRE((is_sound && sent == received && owned == kCount));
  }
}

TEST_CASE("Halving works for many chunks, with any placement of the tensors") {
  const RankBody body = [](Runtime& runtime) {
    for (int salt = 0; const Placement placement : kAllPlacements) {
      perform(runtime, {.collective = ++salt == 2 ? Collective::reduce : Collective::allreduce,
                        .dtypes = {DType::float64, DType::float64},
                        .rows = 3,
                        .columns = 601,
                        .placement = placement,
                        .salt = salt});
    }
    perform(runtime, {.dtypes = {DType::bfloat16}, .rows = 11000, .columns = 1});
  };
  on_hosts(GENERATE("ab", "abcab", "abcdefg"), body,
           {kTinyChunks, {"ROUNDEL_CROSS_ALLREDUCE", "halving"}});
}

TEST_CASE("Collectives of many chunks work on uneven and interleaved hosts") {
  const auto [layout, tree] = GENERATE(table<std::string, bool>(
      {{"ab", true}, {"aabbb", false}, {"abcab", true}, {"abcdefg", true}, {"abcc", false}}));
  const SettingValues settings{kTinyChunks,
                               {"ROUNDEL_CROSS_ALLREDUCE", "direct"},
                               {"ROUNDEL_CROSS_BROADCAST", tree ? "tree" : "chain"}};
  const RankBody body = [](Runtime& runtime) { perform_every_collective(runtime, 150); };
  on_hosts(layout, body, settings);
}

TEST_CASE("Several rails share an allreduce") {
  on_hosts(
      "aabbb",
      [](Runtime& runtime) {
        perform(runtime, {.dtypes = {DType::float64},
                          .rows = 33001,
                          .columns = 1,
                          .placement = Placement::in_place});
      },
      {{"ROUNDEL_CHUNK_BYTES", "16K"}, {"ROUNDEL_CROSS_ALLREDUCE", GENERATE("direct", "halving")}});
}

TEST_CASE("All ranks of a host may have joined") {
  const RankBody body = [](Runtime& runtime) {
    const std::vector<int> joined{0, 1, 2, 5};
    if (std::ranges::count(joined, runtime.rank()) == 0) {
      for (const ReduceOp op : kAllOps) {
        perform(runtime, {.dtypes = {DType::bfloat16, DType::int16}, .op = op, .joined = joined});
      }
      perform(runtime, {.collective = Collective::allgather, .joined = joined});
    }
    runtime.join();
  };
  for (const std::string& algorithm : algorithm_names(Tunable::cross_allreduce)) {
    CAPTURE(algorithm);
    on_hosts("abbcdde", body, {{"ROUNDEL_CROSS_ALLREDUCE", algorithm}});
  }
}

/// The reference sum of one scalar: rank order within a host, and then up the tree of hosts.
class ReferenceSum {
 public:
  ReferenceSum(std::string layout, DType dtype) : layout_(std::move(layout)), dtype_(dtype) {}

  double operator()(const Values& by_rank) const {
    std::map<char, float> partials;
    for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
      partials[layout_[rank]] += static_cast<float>(by_rank[rank]);
    }
    std::vector<float> rounded;
    rounded.reserve(partials.size());
    for (const auto& [host, partial] : partials) rounded.push_back(round(partial));
    return round(tree(rounded));
  }

 private:
  float round(float value) const {
    if (dtype_ == DType::float32) return value;
    return static_cast<float>(decode_half(dtype_, encode_half(dtype_, value)));
  }
  static float tree(std::span<const float> values) {  // NOLINT(misc-no-recursion)
    const std::size_t lower = (values.size() + 1) / 2;
    return values.size() == 1 ? values[0] : tree(values.first(lower)) + tree(values.subspan(lower));
  }

  std::string layout_;
  DType dtype_;
};

TEST_CASE("Across hosts, a sum has the reference's bits whatever the algorithm and fusion") {
  const std::string layout = GENERATE("abaa", "abcdeaa");
  constexpr std::int64_t kCount = 7 * 30;
  std::mt19937 random(1);
  std::lognormal_distribution<double> size(0, 2);
  std::vector<std::vector<Array>> inputs;
  std::vector<Values> answers;
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    std::vector<Values> by_position(kCount);
    inputs.emplace_back();
    for (std::size_t rank = 0; rank < layout.size(); ++rank) {
      Values values(kCount);
      for (double& value : values) value = size(random) * (random() % 2 == 0 ? 1 : -1);
      values = inputs.back().emplace_back(Array(dtype, {kCount}, values)).values();
      for (std::int64_t i = 0; i < kCount; ++i) by_position[i].push_back(values[i]);
    }
    std::ranges::transform(by_position, answers.emplace_back(kCount).begin(),
                           ReferenceSum(layout, dtype));
  }
  const RankBody body = [&](Runtime& runtime) {
    for (std::size_t type = 0; type < inputs.size(); ++type) {
      Request request{.operands = {{inputs[type][runtime.rank()].tensor()}}, .op = ReduceOp::sum};
      EXPECT(result_of(runtime.run(request)) == answers[type]);
      request.operands.push_back(request.operands[0]);
      EXPECT(values_of(*runtime.run(request).output(1)) == answers[type]);
      request.collective = Collective::reducescatter;
      const Values share = result_of(runtime.run(request));
      EXPECT(runtime.rank() > 0 || std::equal(share.begin(), share.end(), answers[type].begin()));
    }
  };
  for (const std::string& algorithm : algorithm_names(Tunable::cross_allreduce)) {
    CAPTURE(algorithm);
    on_hosts(layout, body, {{"ROUNDEL_CROSS_ALLREDUCE", algorithm}});
  }
}

TEST_CASE("Across hosts, a mean of the largest values neither overflows nor wraps") {
  on_hosts(GENERATE("abc", "aaabcde"), [](Runtime& runtime) {
    for (const auto& [dtype, largest] :
         {std::pair{DType::float16, 65504.0}, {DType::int8, 127.0}}) {
      for (const std::int64_t count : {1, 20000}) {
        const Array array(dtype, {count}, Values(count, largest));
        const Values mean = result_of(runtime.run({.operands = {{array.tensor()}}}));
        // One unit in the last place may go to the rounding of a host's partial.
        EXPECT(mean.back() <= largest && mean.back() >= largest - (dtype == DType::int8 ? 0 : 32));
      }
    }
  });
}

TEST_CASE("A host sends the minimum bytes for an allreduce, however many ranks it has") {
  const std::string layout = GENERATE("aab", "aabbcc", "abcde");
  constexpr std::int64_t kBytes = 600000;
  Network network(1);
  JobOptions options = spread_over(layout);
  options.fabric = [&](int rank) { return network.fabric(rank); };
  run_job(options, [](Runtime& runtime) {
    std::vector<float> zeros(kBytes / sizeof(float));
    runtime.run({.operands = {in_place({zeros.data(), DType::float32, {std::ssize(zeros)}})}});
  });
  std::map<char, double> by_host;
  for (int from = 0; from < options.ranks; ++from) {
    for (int to = 0; to < options.ranks; ++to) {
      by_host[layout[from]] += static_cast<double>(network.bytes_sent(from, to));
    }
  }
  const auto hosts = static_cast<double>(by_host.size());
  for (const auto& [host, bytes] : by_host) {
    CHECK(std::abs((bytes / (2 * (hosts - 1) / hosts * kBytes)) - 1) < 0.01);
  }
}

}  // namespace
}  // namespace roundel::test

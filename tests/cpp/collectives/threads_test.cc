// Collectives that are spread over several threads. The ranks use real sockets on the loopback.
#include <cmath>
#include <random>
#include <thread>

#include "collectives/threads/partitions.h"
#include "support/catch.h"
#include "support/exercise.h"
#include "support/layouts.h"
#include "transports/thread_count.h"

namespace roundel::test {
namespace {

/// With chunks of 4 KiB, each further 8 KiB get a thread. The ranks differ in their numbers of
/// threads, of which `threads` is the lowest.
void with_tcp_threads(const std::string& layout, int threads, const RankBody& body,
                      SettingValues settings = {}) {
  CAPTURE(layout, threads);
  settings.insert({{"ROUNDEL_TRANSPORT", "tcp"}, {"ROUNDEL_CHUNK_BYTES", "4K"}});
  const auto of_rank = [&](int rank) {
    return SettingValues{{"ROUNDEL_HOST_ID", {layout[rank]}},
                         {"ROUNDEL_TCP_THREADS", std::to_string(threads + (rank % 2))}};
  };
  run_job(
      {.ranks = static_cast<int>(layout.size()), .settings = settings, .rank_settings = of_rank},
      body);
}

Values uneven_values(std::int64_t count, int seed) {
  std::mt19937 random(seed);
  Values values(count);
  for (double& value : values) value = std::normal_distribution<float>(0, 3)(random);
  return values;
}

TEST_CASE("Threads share every collective, with any placement of the tensors") {
  const auto [layout, algorithm] = GENERATE(
      table<std::string, std::string>({{"ab", "direct"}, {"aabb", "direct"}, {"abca", "halving"}}));
  const RankBody body = [](Runtime& runtime) {
    perform_every_collective(runtime);
    if (runtime.rank() > 0) {
      perform(runtime, {.dtypes = {DType::float64}, .rows = 4000, .columns = 1, .joined = {0}});
    }
    runtime.join();
  };
  with_tcp_threads(layout, 3, body, {{"ROUNDEL_CROSS_ALLREDUCE", algorithm}});
}

TEST_CASE("Sums and the residuals of int8 have the same bits on any number of threads") {
  const std::string layout = GENERATE("abc", "aabb");
  const auto results_on = [&](int threads) {
    std::vector<std::vector<std::vector<std::byte>>> by_rank(layout.size());
    with_tcp_threads(layout, threads, [&](Runtime& runtime) {
      const Array large(DType::float32, {13001}, uneven_values(13001, runtime.rank()));
      const Array small(DType::float32, {300}, uneven_values(300, runtime.rank() + 10));
      const std::array residuals{Array(DType::bfloat16, {300}), Array(DType::bfloat16, {13001})};
      using enum Compression;
      for (const Compression compression : {none, bf16, int8, int8}) {
        Request request{.operands = {in_place(small.tensor()), in_place(large.tensor())},
                        .compression = compression};
        for (const Array& residual : residuals) {
          if (compression == int8)
            request.residuals.push_back({residual.tensor(), residual.tensor()});
        }
        runtime.run(request);
        for (const Array& array : {small, large, residuals[0], residuals[1]}) {
          by_rank[runtime.rank()].push_back(*array.memory());
        }
        fill(large.tensor(), uneven_values(13001, runtime.rank() + 20));
      }
    });
    return by_rank;
  };
  REQUIRE((results_on(1) == results_on(3)));
}

TEST_CASE("A NaN is traced to its rank and tensor, whichever thread meets it") {
  with_tcp_threads("aba", 3, [](Runtime& runtime) {
    constexpr std::int64_t kCount = 4000;
    for (const Compression compression :
         {Compression::none, Compression::fp16, Compression::int8}) {
      for (int culprit = 0; culprit < runtime.size(); ++culprit) {
        std::vector<Array> arrays;
        Request request{.compression = compression, .on_non_finite = OnNonFinite::record};
        for (int index = 0; index < runtime.size(); ++index) {
          Values values(kCount, 1);
          if (index == culprit && runtime.rank() == culprit) values.back() = std::nan("");
          arrays.emplace_back(DType::float32, Dims{kCount}, values);
          request.operands.push_back(in_place(arrays.back().tensor()));
        }
        const Handle handle = runtime.run(request);
        const NonFinite* found = handle.non_finite();
        EXPECT(found != nullptr && found->cause == NonFinite::Cause::input);
        EXPECT(found->rank == culprit && std::cmp_equal(found->operand, culprit));
      }
    }
  });
}

TEST_CASE("A tensor that one rank passes twice is read before another thread overwrites it") {
  with_tcp_threads("ab", 2, [](Runtime& runtime) {
    constexpr std::int64_t kCount = 20000;
    for (int repeat = 0; repeat < 5; ++repeat) {
      const Array head(DType::float32, {kCount / 2});
      const Array tail(DType::float32, {kCount / 2});
      const Array first(DType::float32, {kCount / 2}, Values(kCount / 2, 1));
      const Array second(DType::float32, {kCount / 2}, Values(kCount / 2, 1));
      // The engine reaches `first` at the end of its half, and the other thread starts with it.
      const Array& again = runtime.rank() == 0 ? first : second;
      runtime.run({.operands = {in_place(head.tensor()), in_place(first.tensor()),
                                in_place(again.tensor()), in_place(tail.tensor())},
                   .op = ReduceOp::sum});
      EXPECT(first.values() == Values(kCount / 2, 2) && again.values() == first.values());
    }
  });
}

TEST_CASE("Process sets that start in different orders share the threads") {
  with_tcp_threads("aab", 2, [](Runtime& runtime) {
    std::vector<Exercise> exercises;
    for (const std::vector<int>& members : {std::vector{0, 2}, {1, 2}, {0, 1, 2}}) {
      const int set = members.size() == 3 ? kWorld : runtime.add_process_set(members);
      if (std::ranges::count(members, runtime.rank()) == 0) continue;
      exercises.push_back({.rows = 9000, .columns = 1, .process_set = set, .members = members});
    }
    if (runtime.rank() == 2) std::ranges::reverse(exercises);
    perform_together(runtime, exercises);
  });
}

TEST_CASE("No thread touches a tensor once its operation has failed") {
  with_tcp_threads("aab", 3, [](Runtime& runtime) {
    std::vector<float> data(1 << 20);
    const Request request{
        .operands = {in_place({data.data(), DType::float32, {std::ssize(data)}})}};
    runtime.run(request);
    const Handle handle = runtime.submit(request);
    if (runtime.rank() == 2) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      runtime.abort("it gives up");
    }
    try {
      handle.wait();
      barrier(runtime);
      EXPECT(false);
    } catch (const Error&) {
      // ThreadSanitizer also sees a thread that only reads.
      std::ranges::fill(data, 7);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    EXPECT(std::ranges::count(data, 7) == std::ssize(data));
  });
}

TEST_CASE("Only memory that is written, and used at two positions, keeps partitions in order") {
  std::vector<float> memory(100);
  const auto at = [&](int first, int count) {
    return Piece{reinterpret_cast<std::byte*>(&memory[first]), count};
  };
  const auto strided = [&](int first, std::int64_t stride) {
    Piece piece = at(first, 10);
    piece.layout =
        std::make_shared<StridedLayout>(Tensor{piece.data, DType::float32, {10}, {stride}});
    return piece;
  };
  const auto overlaps = [](const std::vector<Piece>& inputs, const std::vector<Piece>& outputs) {
    Plan plan;
    plan.reset(Pattern::allreduce, 2, DType::float32, DType::float32);
    for (const Piece& piece : inputs) plan.sends[0].append(piece);
    for (const Piece& piece : outputs) plan.receives[0].append(piece);
    return may_overlap(plan);
  };
  CHECK(!overlaps({at(10, 10), at(0, 10)}, {at(10, 10), at(0, 10)}));
  CHECK(!overlaps({at(0, 10), at(0, 10)}, {at(10, 10), at(20, 10)}));
  CHECK(!overlaps({strided(0, 3)}, {strided(0, 3)}));
  CHECK(!overlaps({strided(0, 3)}, {at(28, 10)}));
  CHECK(overlaps({at(0, 10), at(0, 10)}, {{.count = 10}, at(0, 10)}));
  CHECK(overlaps({at(0, 10)}, {at(9, 10)}));
  CHECK(overlaps({strided(0, 3)}, {at(27, 10)}));
  CHECK(overlaps({strided(0, 3)}, {at(0, 10)}));
  CHECK(overlaps({strided(50, -3)}, {at(14, 10)}));
}

TEST_CASE("A rank has further threads only if CPUs, the link and the limit on files allow it") {
  const auto count = [](double cpus, int megabits, std::int64_t files = 1 << 20) {
    return default_thread_count({cpus, megabits, files, 64});
  };
  CHECK(count(0.5, 400000) == 1);
  CHECK(count(3.9, 400000) == 1);
  CHECK(count(4, 400000) == 2);
  CHECK(count(96, 400000) == 8);
  CHECK(count(96, 10000) == 1);
  CHECK(count(96, 25000) == 2);
  CHECK(count(96, 0) == 4);
  CHECK(count(96, 400000, 1024) == 3);

  const std::vector<CpuSet> masks{0xff, 0xff, 0xf00, 0x1000};
  CHECK(share_of_cpus(masks[0], masks) == 4);
  CHECK(share_of_cpus(masks[2], masks) == 4);
  CHECK(share_of_cpus(masks[3], masks) == 1);
}

}  // namespace
}  // namespace roundel::test

// What the reducer computes and what it costs, as a C++ program with fixed buffers uses it.
#include <barrier>
#include <mutex>
#include <random>
#include <set>

#include "replica.h"
#include "support/metered_network.h"

namespace roundel::test {
namespace {

TEST_CASE("The reducer averages gradients, in a job of any size") {
  const RankBody body = with_replica({}, [](Runtime&, Reducer&, Replica& own) { own.train(5); });
  for (const int ranks : {1, 2, 4}) on_each_transport(ranks, body, kSmallBuckets);
  on_each_transport(3, body);
}

TEST_CASE("The reducer takes an op, a predivisor and a process set") {
  run_job({.ranks = 3}, [](Runtime& runtime) {
    const int set = runtime.add_process_set({0, 2});
    if (runtime.rank() == 1) return;
    Reducer reducer(runtime, set);
    Replica own(runtime, reducer, {.op = ReduceOp::sum, .predivide = 4});
    own.backward(0);
    own.expect_average({{0, 0}, {2, 0}}, kEveryParameter, 3);
  });
}

TEST_CASE("A full bucket is reduced before the backward pass ends") {
  const auto body = [](Runtime& runtime, Reducer& reducer, Replica& own) {
    own.train(1);
    const std::int64_t before = runtime.stats().operations;
    own.compute(1, {4, 3});
    sleep_until([&] { return runtime.stats().operations == before + 2; });
    own.compute(1, {2, 1, 0});
    reducer.finish();
    own.expect_average(own.passes_of_all(1));
  };
  on_each_transport(2, with_replica({}, body), kSmallBuckets);
}

TEST_CASE("A steady step exchanges nothing beyond its buckets") {
  const auto [bucket_bytes, buckets] = GENERATE(table<std::string, int>({{"256", 3}, {"1M", 1}}));
  std::barrier everyone(3);
  const auto body = [&, buckets = buckets](Runtime& runtime, Reducer& reducer, Replica& own) {
    // While one rank reads its counts, no other may start a round.
    const auto settled_stats = [&] {
      everyone.arrive_and_wait();
      const Stats stats = runtime.stats();
      everyone.arrive_and_wait();
      return stats;
    };
    own.train(3);
    const Stats before = settled_stats();
    own.backward(3);
    const Stats reduced = settled_stats();
    reducer.begin_step(own.optimizer);
    own.update();
    const Stats after = settled_stats();
    EXPECT(reduced.transfers - before.transfers <= buckets);
    EXPECT(reduced.by_collective[0].operations - before.by_collective[0].operations == buckets);
    EXPECT(after.rounds == reduced.rounds && after.operations == reduced.operations);
  };
  on_each_transport(3, with_replica({}, body), {{"ROUNDEL_FUSION_BYTES", bucket_bytes}});
}

TEST_CASE("The bits of a gradient do not depend on the buckets") {
  for (const std::string layout : {"aaa", "aabc"}) {
    std::mutex mutex;
    std::set<std::vector<Floats>> results;
    const auto body = [&](Runtime& runtime, Reducer& reducer, Replica& own) {
      own.train(1);
      std::mt19937 random(runtime.rank());
      for (const int index : kEveryParameter) {
        for (float& value : own.gradients[index]) value = std::normal_distribution<float>()(random);
        reducer.mark_ready(own.optimizer, index);
      }
      reducer.finish();
      const std::scoped_lock lock(mutex);
      results.insert(own.gradients);
    };
    for (const char* bytes : {"4", "256", "4K", "64M"}) {
      JobOptions options = spread_over(layout);
      options.settings = {{"ROUNDEL_FUSION_BYTES", bytes}};
      run_job(options, with_replica({}, body));
    }
    CHECK(results.size() == 1);
  }
}

TEST_CASE("Passes accumulate locally until the last of a step, or until the step") {
  early_and_late({.passes_per_step = 3}, [](Runtime& runtime, Reducer& reducer, Replica& own) {
    for (const Indices& counts : {Indices{3, 3, 3}, {3, 1, 2}, {2, 2, 2}, {3, 3, 3}}) {
      const std::int64_t before = runtime.stats().operations;
      for (int pass = 0; pass < counts[runtime.rank()]; ++pass) {
        EXPECT(runtime.stats().operations == before);
        own.backward(pass, kEveryParameter, pass > 0);
      }
      reducer.begin_step(own.optimizer);
      Replica::Passes passes;
      for (int rank = 0; rank < 3; ++rank) {
        for (int pass = 0; pass < counts[rank]; ++pass) passes.emplace_back(rank, pass);
      }
      own.expect_average(passes);
      own.update();
    }
  });
}

TEST_CASE("A sharded reducer gives each rank its share, and the whole batch weight") {
  early_and_late({.is_sharded = true}, [](Runtime& runtime, Reducer& reducer, Replica& own) {
    // Where the shares of parameters of 7, 1, 0, 2000 and 70 elements begin and end.
    const std::vector<Indices> bounds{
        {0, 3, 5, 7}, {0, 1, 1, 1}, {0, 0, 0, 0}, {0, 667, 1334, 2000}, {0, 24, 47, 70}};
    const int rank = runtime.rank();
    for (int step = 0; step < 4; ++step) {
      Replica::Passes passes = own.passes_of_all(step);
      if (step == 2) passes.pop_back();
      if (step != 2 || rank != 2) {
        reducer.set_batch_weight(own.optimizer, 3 * (rank + 1));
        own.backward(step);
      }
      reducer.begin_step(own.optimizer);
      EXPECT(reducer.batch_weight(own.optimizer) == (step == 2 ? 3 : 6));
      for (const int index : kEveryParameter) {
        const Floats expected = own.average(passes, index);
        for (int i = bounds[index][rank]; i < bounds[index][rank + 1]; ++i) {
          EXPECT(own.gradients[index][i] == expected[i]);
        }
      }
      reducer.end_step(own.optimizer);
    }
  });
}

TEST_CASE("Batch weights add up over passes, and are averaged like the gradients") {
  early_and_late({.passes_per_step = 2}, [](Runtime& runtime, Reducer& reducer, Replica& own) {
    for (int step = 0; step < 4; ++step) {
      if (runtime.rank() == step) {
        reducer.set_batch_weight(own.optimizer, 1000);
        reducer.abandon();
      }
      for (int pass = 0; pass < 2; ++pass) {
        reducer.set_batch_weight(own.optimizer, runtime.rank() * (step + pass));
        own.backward(step, kEveryParameter, pass > 0);
      }
      reducer.begin_step(own.optimizer);
      EXPECT(reducer.batch_weight(own.optimizer) == (2 * step) + 1);
      own.expect_average(own.passes_of_all(step), kEveryParameter, 2);
      own.update();
    }
  });
}

TEST_CASE("With int8, the rounding error of one step is sent in a later one") {
  const bool is_set_late = GENERATE(false, true);
  on_hosts("ab", [&](Runtime& runtime) {
    Reducer reducer(runtime);
    const ReducerOptions options{.op = ReduceOp::sum, .compression = Compression::int8};
    Replica own(runtime, reducer, is_set_late ? ReducerOptions{} : options, {2});
    reducer.set_options(own.optimizer, options);
    // The quantization step is 1, so the quarters show once they add up to more than a half. A
    // skipped step leaves the residual unchanged.
    for (const auto& [is_taken, expected] :
         {std::pair{true, 0.0F}, {true, 0.0F}, {false, 1.0F}, {true, 1.0F}, {true, 0.0F}}) {
      own.gradients[0][0] = runtime.rank() == 0 ? 127 : 0;
      own.gradients[0][1] = runtime.rank() == 0 ? 0.25F : 0;
      reducer.mark_ready(own.optimizer, 0);
      reducer.finish();
      reducer.begin_step(own.optimizer);
      EXPECT(own.gradients[0] == Floats{127, expected});
      reducer.end_step(own.optimizer, is_taken);
    }
  });
}

/// The most bytes of negotiation that any rank receives in a steady step, for each round.
std::int64_t negotiation_bytes(int hosts, int ranks_per_host) {
  const int ranks = hosts * ranks_per_host;
  MeteredNetwork network(ranks);
  std::barrier everyone(ranks);
  std::vector<std::int64_t> bytes(ranks);
  JobOptions job{.ranks = ranks,
                 .settings = {kLongBatchDelay, {"ROUNDEL_PEER_TIMEOUT", "0"}},
                 .fabric = [&](int rank) { return network.fabric(rank); },
                 .has_heartbeats = false};
  job.rank_settings = [&](int rank) {
    return SettingValues{{"ROUNDEL_HOST_ID", std::to_string(rank / ranks_per_host)}};
  };
  run_job(job, [&](Runtime& runtime) {
    Reducer reducer(runtime);
    Replica own(runtime, reducer, {}, {7, 1, 0, 20, 70});
    for (int step = 0; step < 4; ++step) {
      everyone.arrive_and_wait();
      network.read_meter(runtime.rank());
      const std::int64_t rounds = runtime.stats().rounds;
      everyone.arrive_and_wait();
      own.backward(step);
      reducer.begin_step(own.optimizer);
      own.update();
      everyone.arrive_and_wait();
      bytes[runtime.rank()] = network.read_meter(runtime.rank()).negotiation.bytes_in /
                              std::max<std::int64_t>(runtime.stats().rounds - rounds, 1);
    }
    everyone.arrive_and_wait();
  });
  return std::ranges::max(bytes);
}

TEST_CASE("The reducer's status grows only with the logarithm of the hosts") {
  // Each of the tree's four levels carries a single status, although 32 ranks have sent one.
  constexpr std::int64_t kLevels = 4;
  constexpr std::int64_t kLongestMessage = 512;
  const std::int64_t bytes = negotiation_bytes(16, 2);
  CHECK(bytes > 0);
  CHECK(bytes <= kLevels * kLongestMessage);
}

}  // namespace
}  // namespace roundel::test

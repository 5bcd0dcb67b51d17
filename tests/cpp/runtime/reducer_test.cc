// The reducer, as a C++ program with fixed gradient buffers uses it.
#include <fmt/core.h>

#include <barrier>
#include <cmath>
#include <mutex>
#include <random>
#include <set>

#include "support/arrays.h"
#include "support/catch.h"
#include "support/media.h"
#include "support/metered_network.h"

namespace roundel::test {
namespace {

using Floats = std::vector<float>;
using Indices = std::vector<int>;

/// The first, the second and the rest of the gradients of a `Replica` then make three buckets.
const SettingValues kSmallBuckets{{"ROUNDEL_FUSION_BYTES", "256"}, {"ROUNDEL_LOG_LEVEL", "error"}};
/// In the order of a backward pass.
const Indices kEveryParameter{4, 3, 2, 1, 0};

/// A rank's model and optimizer. Its gradients are multiples of 60, so every average is exact.
class Replica {
 public:
  Replica(Runtime& runtime, Reducer& shared, ReducerOptions options = {},
          const Indices& sizes = {7, 1, 0, 2000, 70})
      : reducer(shared), rank_(runtime.rank()), size_(runtime.size()) {
    std::vector<Parameter> parameters;
    for (const int size : sizes) {
      parameters.push_back({fmt::format("p{}", parameters.size()),
                            {weights.emplace_back(size, 1.0F).data(), DType::float32, {size}},
                            {gradients.emplace_back(size, -1.0F).data(), DType::float32, {size}}});
    }
    optimizer = reducer.add_optimizer(std::move(parameters), std::move(options));
  }

  static float gradient_of(int rank, int salt, int index, std::size_t element) {
    return static_cast<float>(60 * (1 + (((rank + 1) * (element + 1) + salt + index) % 13)));
  }

  /// Computes gradients, and leaves the pass open.
  void compute(int salt, const Indices& used = kEveryParameter, bool accumulates = false) {
    for (const int index : used) {
      Floats& gradient = gradients[index];
      for (std::size_t i = 0; i < gradient.size(); ++i) {
        gradient[i] = (accumulates ? gradient[i] : 0) + gradient_of(rank_, salt, index, i);
      }
      reducer.mark_ready(optimizer, index);
    }
  }

  void backward(int salt, const Indices& used = kEveryParameter, bool accumulates = false) {
    compute(salt, used, accumulates);
    reducer.finish();
  }

  void update() {
    for (const int index : kEveryParameter) {
      if (!reducer.has_gradient(optimizer, index)) continue;
      for (std::size_t i = 0; i < weights[index].size(); ++i) {
        weights[index][i] -= gradients[index][i];
      }
    }
    reducer.end_step(optimizer);
  }

  /// Plain steps on all ranks, each with its result checked.
  void train(int steps) {
    for (int step = 0; step < steps; ++step) {
      backward(step);
      EXPECT(!reducer.begin_step(optimizer));
      expect_average(passes_of_all(step));
      update();
    }
  }

  /// The rank and salt of each pass that has contributed.
  using Passes = std::vector<std::pair<int, int>>;

  Passes passes_of_all(int salt) const {
    Passes passes;
    for (int rank = 0; rank < size_; ++rank) passes.emplace_back(rank, salt);
    return passes;
  }

  Floats average(const Passes& passes, int index, float factor = 1) const {
    Floats total(gradients[index].size());
    for (std::size_t i = 0; i < total.size(); ++i) {
      for (const auto& [rank, salt] : passes) total[i] += gradient_of(rank, salt, index, i);
      total[i] = total[i] * factor / static_cast<float>(size_);
    }
    return total;
  }

  void expect_average(const Passes& passes, const Indices& indices = kEveryParameter,
                      float factor = 1) {
    for (const int index : indices) {
      EXPECT(reducer.has_gradient(optimizer, index));
      EXPECT(gradients[index] == average(passes, index, factor));
    }
  }

  Reducer& reducer;
  int optimizer = 0;
  std::vector<Floats> weights;
  std::vector<Floats> gradients;

 private:
  int rank_;
  int size_;
};

using ReplicaBody = std::function<void(Runtime&, Reducer&, Replica&)>;

RankBody with_replica(const ReducerOptions& options, const ReplicaBody& body) {
  return [=](Runtime& runtime) {
    Reducer reducer(runtime);
    Replica replica(runtime, reducer, options);
    body(runtime, reducer, replica);
  };
}

/// On three ranks: once from the first step, and once when the loop is steady.
void early_and_late(const ReducerOptions& options, const ReplicaBody& body) {
  for (const int steps : {0, 4}) {
    CAPTURE(steps);
    const RankBody rank = with_replica({}, [&](Runtime& runtime, Reducer& reducer, Replica& own) {
      own.train(steps);
      reducer.set_options(own.optimizer, options);
      body(runtime, reducer, own);
    });
    run_job({.ranks = 3, .settings = kSmallBuckets}, rank);
    on_hosts("aab", rank, kSmallBuckets);
  }
}

TEST_CASE("The reducer averages gradients, in a job of any size") {
  const RankBody body = with_replica({}, [](Runtime&, Reducer&, Replica& own) { own.train(5); });
  for (const int ranks : {1, 2, 4}) on_each_medium(ranks, body, kSmallBuckets);
  on_each_medium(3, body);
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
  on_each_medium(2, with_replica({}, body), kSmallBuckets);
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
  on_each_medium(3, with_replica({}, body), {{"ROUNDEL_FUSION_BYTES", bucket_bytes}});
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

TEST_CASE("A parameter that a rank has not used counts as zeros, and one that none has is left") {
  early_and_late({}, [](Runtime& runtime, Reducer& reducer, Replica& own) {
    const std::vector<Indices> used{{4, 3, 2}, {2, 1, 3}, {2}};
    const Floats untouched = own.gradients[0];
    own.backward(9, used[runtime.rank()]);
    reducer.begin_step(own.optimizer);
    own.expect_average({{0, 9}}, {4});
    own.expect_average({{0, 9}, {1, 9}}, {3});
    own.expect_average({{1, 9}}, {1});
    EXPECT(!reducer.has_gradient(own.optimizer, 0) && own.gradients[0] == untouched);
    own.update();
    own.train(2);
  });
}

TEST_CASE("A rank that skips a pass gets the gradients as the others have clipped them") {
  early_and_late({}, [](Runtime& runtime, Reducer& reducer, Replica& own) {
    if (runtime.rank() != 0) {
      own.backward(9);
      for (Floats& gradient : own.gradients) {
        for (float& value : gradient) value /= 2;
      }
    }
    EXPECT(reducer.begin_step(own.optimizer).value_or(0) > 0);
    own.expect_average({{1, 9}, {2, 9}}, kEveryParameter, 0.5F);
    own.update();
    own.train(4);
  });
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

TEST_CASE("Gradients add up when one rank sends its own a round later than the others") {
  const RankBody body = [](Runtime& runtime) {
    Reducer reducer(runtime);
    Replica often(runtime, reducer, {.name = "often"});
    Replica seldom(runtime, reducer, {.name = "seldom", .passes_per_step = 2});
    seldom.train(1);
    // The next pass is the second for `seldom` on rank 0 alone.
    if (runtime.rank() == 0) seldom.backward(1);
    seldom.compute(2, kEveryParameter, runtime.rank() == 0);
    often.backward(2);
    reducer.begin_step(std::array{often.optimizer, seldom.optimizer});
    often.expect_average(often.passes_of_all(2));
    seldom.expect_average({{0, 1}, {0, 2}, {1, 2}, {2, 2}});
  };
  on_each_medium(3, body, kSmallBuckets);
}

TEST_CASE("Without waits_in_finish, a pass ends although other ranks have not begun theirs") {
  std::barrier everyone(3);
  early_and_late({.waits_in_finish = false}, [&](Runtime& runtime, Reducer& reducer, Replica& own) {
    for (int step = 0; step < 4; ++step) {
      if (runtime.rank() != 0) everyone.arrive_and_wait();
      own.backward(step);
      if (runtime.rank() == 0) everyone.arrive_and_wait();
      EXPECT(reducer.is_pending(own.optimizer));
      if (step > 0) {
        expect_error(ErrorCode::invalid_argument, {"'p4' is being reduced"},
                     [&] { reducer.mark_ready(own.optimizer, 4); });
      }
      reducer.begin_step(own.optimizer);
      own.expect_average(own.passes_of_all(step));
      own.update();
    }
  });
}

TEST_CASE("A pass that fails before any of it is sent counts as skipped") {
  early_and_late({}, [](Runtime& runtime, Reducer& reducer, Replica& own) {
    if (runtime.rank() == 1) {
      own.compute(9, {1});
      reducer.abandon();
    } else {
      own.backward(9);
    }
    reducer.begin_step(own.optimizer);
    own.expect_average({{0, 9}, {2, 9}});
    own.update();
    own.train(3);
  });
}

TEST_CASE("A pass that fails after some of it is sent drops every rank's gradients") {
  const auto body = [](Runtime& runtime, Reducer& reducer, Replica& own) {
    own.train(3);
    if (runtime.rank() == 1) {
      own.compute(9, {4});
      reducer.abandon();
    } else {
      own.backward(9);
    }
    reducer.begin_step(own.optimizer);
    for (const int index : kEveryParameter) EXPECT(!reducer.has_gradient(own.optimizer, index));
    own.update();
    own.train(3);
  };
  on_each_medium(3, with_replica({}, body), kSmallBuckets);
}

TEST_CASE("Ranks train on while one has joined, and all start afresh afterwards") {
  early_and_late({.op = ReduceOp::sum}, [](Runtime& runtime, Reducer& reducer, Replica& own) {
    for (int step = 0; step < 4 && runtime.rank() != 0; ++step) {
      own.backward(step);
      reducer.begin_step(own.optimizer);
      own.expect_average({{1, step}, {2, step}}, kEveryParameter, 3);
      own.update();
    }
    Request broadcast{.collective = Collective::broadcast, .root = runtime.join()};
    for (Floats& weights : own.weights) {
      broadcast.operands.push_back(
          in_place({weights.data(), DType::float32, {std::ssize(weights)}}));
    }
    runtime.run(std::move(broadcast));
    reducer.set_options(own.optimizer, {});
    own.train(4);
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

TEST_CASE("A batch weight on only some ranks is an error on all") {
  early_and_late({}, [](Runtime& runtime, Reducer& reducer, Replica& own) {
    if (runtime.rank() == 1) reducer.set_batch_weight(own.optimizer, 5);
    expect_error(ErrorCode::mismatch, {"had a batch weight on rank 1"}, [&] { own.backward(0); });
    own.train(3);
  });
}

TEST_CASE("With int8, what rounding keeps from one step is sent in a later one") {
  const bool is_set_late = GENERATE(false, true);
  on_hosts("ab", [&](Runtime& runtime) {
    Reducer reducer(runtime);
    const ReducerOptions options{.op = ReduceOp::sum, .compression = Compression::int8};
    Replica own(runtime, reducer, is_set_late ? ReducerOptions{} : options, {2});
    reducer.set_options(own.optimizer, options);
    // The codes go in steps of 1, so the quarters show once they add up to more than a half. A step
    // that is not taken leaves the residual as it was.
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

void backward_with_nan(Replica& own, bool has_nan) {
  own.compute(0, {4, 3, 2, 0});
  own.gradients[1][0] = has_nan ? NAN : 1;
  own.reducer.mark_ready(own.optimizer, 1);
  own.reducer.finish();
}

TEST_CASE("Every rank learns which gradient is not finite, and whose it was") {
  const ReducerOptions options{.on_non_finite = OnNonFinite::record};
  early_and_late(options, [](Runtime& runtime, Reducer& reducer, Replica& own) {
    backward_with_nan(own, runtime.rank() == 2);
    reducer.begin_step(own.optimizer);
    const NonFinite* const verdict = reducer.non_finite(own.optimizer);
    EXPECT(verdict != nullptr && verdict->operand == 1 && verdict->rank == 2);
    EXPECT(verdict->message.find("'optimizer.p1' is not finite") != std::string::npos);
    reducer.end_step(own.optimizer, false);
    EXPECT(reducer.non_finite(own.optimizer) == nullptr);
    own.train(2);
  });
}

TEST_CASE("Training goes on after a raised NaN, even on a rank that had skipped the pass") {
  const ReducerOptions options{.on_non_finite = OnNonFinite::raise};
  early_and_late(options, [](Runtime& runtime, Reducer& reducer, Replica& own) {
    expect_error(ErrorCode::non_finite, {"'optimizer.p1'", "rank 2"}, [&] {
      if (runtime.rank() != 0) backward_with_nan(own, runtime.rank() == 2);
      reducer.begin_step(own.optimizer);
    });
    reducer.end_step(own.optimizer, false);
    own.backward(0);
    reducer.begin_step(own.optimizer);
    own.update();
    own.train(5);
  });
}

TEST_CASE("Weights that differ at the first step are an error that names the parameter") {
  on_each_medium(3, with_replica({}, [](Runtime& runtime, Reducer& reducer, Replica& own) {
                   if (runtime.rank() == 2) own.weights[3].back() = 2;
                   own.backward(0);
                   expect_error(ErrorCode::mismatch,
                                {"'optimizer.p3' differ", "and 2 at the first step"},
                                [&] { reducer.begin_step(own.optimizer); });
                 }));
}

TEST_CASE("One weight that drifts is found within a rotation of the checksums") {
  run_job({}, [](Runtime& runtime) {
    Reducer reducer(runtime);
    Replica own(runtime, reducer, {}, {7, 1, 0, 40000, 70});
    own.train(3);
    if (runtime.rank() == 1) own.weights[3][30000] += 1;
    expect_error(ErrorCode::mismatch, {"'optimizer.p3' differ between ranks 0 and 1 after step"},
                 [&] { own.train(5); });
  });
}

TEST_CASE("Ranks whose parameters differ all get an error") {
  const auto [sizes, phrase] = GENERATE(table<Indices, std::string>(
      {{{3, 5}, "'optimizer.p1', float32 [5]"}, {{3, 4, 1}, "wrapped different parameters"}}));
  on_each_medium(2, [&, sizes = sizes, phrase = phrase](Runtime& runtime) {
    Reducer reducer(runtime);
    Replica own(runtime, reducer, {}, runtime.rank() == 0 ? Indices{3, 4} : sizes);
    expect_error(ErrorCode::mismatch, {phrase}, [&] { own.backward(0, {1, 0}); });
    barrier(runtime);
  });
}

TEST_CASE("A second pass on only one rank of a steady loop is an error on all") {
  const auto body = [](Runtime& runtime, Reducer& reducer, Replica& own) {
    own.train(3);
    own.backward(3);
    if (runtime.rank() != 1) {
      reducer.begin_step(own.optimizer);
      own.update();
    }
    expect_error(ErrorCode::mismatch, {"rank 1 ran an extra backward pass", "synchronize()"},
                 [&] { own.backward(4); });
    EXPECT(!reducer.has_gradient(own.optimizer, 0));
  };
  on_each_medium(3, with_replica({}, body), kSmallBuckets);
}

TEST_CASE("With synchronize, ranks may run different numbers of passes") {
  early_and_late({}, [](Runtime& runtime, Reducer& reducer, Replica& own) {
    own.backward(3);
    if (runtime.rank() == 1) own.backward(4, {3, 0});
    EXPECT(reducer.synchronize({&own.optimizer, 1}) == 1);
    own.expect_average({{1, 4}}, {3, 0});
    own.expect_average(own.passes_of_all(3), {4, 1});
    own.update();
    own.train(3);
  });
}

TEST_CASE("A rank that has exited fails the pass, and leaves no gradient to step on") {
  early_and_late({}, [](Runtime& runtime, Reducer& reducer, Replica& own) {
    if (runtime.rank() == 2) return;
    expect_error(ErrorCode::peer_lost, {"has exited"}, [&] { own.backward(0); });
    EXPECT(!reducer.has_gradient(own.optimizer, 4));
    expect_error(ErrorCode::peer_lost, {}, [&] { reducer.begin_step(own.optimizer); });
  });
}

TEST_CASE("The reducer rejects bad arguments, and is none the worse for it") {
  const auto body = [](Runtime& runtime, Reducer& reducer, Replica& own) {
    const auto rejects = [](std::string_view phrase, const std::function<void()>& call) {
      expect_error(ErrorCode::invalid_argument, {phrase}, call);
    };
    Floats memory(4);
    const Tensor two{memory.data(), DType::float32, {2}};
    const auto rejects_gradient = [&](std::string_view phrase, const Tensor& gradient) {
      rejects(phrase, [&] { reducer.add_optimizer({{"w", two, gradient}}); });
    };
    rejects_gradient("its weights' shape", {memory.data(), DType::float32, {4}});
    rejects_gradient("must be contiguous", {memory.data(), DType::float32, {2}, {2}});
    rejects_gradient("do not fit the shape", {memory.data(), DType::float32, {2}, {1, 1}});
    rejects_gradient("data is null", {nullptr, DType::float32, {2}});
    rejects("its own name", [&] { reducer.add_optimizer({{"w", two, two}, {"w", two, two}}); });
    rejects("its own name", [&] { reducer.add_optimizer({{"p0", two, two}}); });
    rejects("store is null", [&] { reducer.add_optimizer(nullptr, {}); });
    rejects("passes_per_step",
            [&] { Replica(runtime, reducer, {.name = "b", .passes_per_step = 0}); });
    rejects("predivide", [&] { reducer.set_options(own.optimizer, {.predivide = 0}); });
    rejects("no optimizer 1", [&] { reducer.mark_ready(1, 0); });
    for (const int index : {-2, -1, 5}) {
      rejects("no parameter", [&] { reducer.mark_ready(own.optimizer, index); });
    }
    rejects("fixed buffers", [&] { reducer.add_parameter(own.optimizer, "late"); });
    for (const double items : {-1.0, double{NAN}, double{INFINITY}}) {
      rejects("finite and not negative", [&] { reducer.set_batch_weight(own.optimizer, items); });
    }
    reducer.options(own.optimizer).op = ReduceOp::sum;
    rejects("needs the op average", [&] { reducer.set_batch_weight(own.optimizer, 1); });
    reducer.options(own.optimizer).op = ReduceOp::average;
    rejects("needs an optimizer", [&] { reducer.begin_step(std::span<const int>()); });
    rejects("process set", [&] { Reducer(runtime, 7); });
    own.train(2);
  };
  run_job({}, with_replica({}, body));
}

/// The most bytes of negotiation that any rank receives in a steady step, for each round.
std::int64_t negotiation_bytes(int hosts, int ranks_per_host) {
  const int ranks = hosts * ranks_per_host;
  MeteredNetwork network(ranks);
  std::barrier everyone(ranks);
  std::vector<std::int64_t> bytes(ranks);
  JobOptions job{.ranks = ranks,
                 .settings = {kHoldBack, {"ROUNDEL_PEER_TIMEOUT", "0"}},
                 .fabric = [&](int rank) { return network.fabric(rank); },
                 .is_watched = false};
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
  // Each of the four levels of the tree carries one status, where 32 ranks have written theirs.
  constexpr std::int64_t kLevels = 4;
  constexpr std::int64_t kLongestMessage = 512;
  const std::int64_t bytes = negotiation_bytes(16, 2);
  CHECK(bytes > 0);
  CHECK(bytes <= kLevels * kLongestMessage);
}

}  // namespace
}  // namespace roundel::test

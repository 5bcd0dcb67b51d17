// The reducer's errors: NaNs, diverged weights, mismatches, lost ranks and bad arguments.
#include <cmath>

#include "replica.h"

namespace roundel::test {
namespace {

TEST_CASE("A batch weight on only some ranks is an error on all") {
  early_and_late({}, [](Runtime& runtime, Reducer& reducer, Replica& own) {
    if (runtime.rank() == 1) reducer.set_batch_weight(own.optimizer, 5);
    expect_error(ErrorCode::mismatch, {"had a batch weight on rank 1"}, [&] { own.backward(0); });
    own.train(3);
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
  on_each_transport(3, with_replica({}, [](Runtime& runtime, Reducer& reducer, Replica& own) {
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
  on_each_transport(2, [&, sizes = sizes, phrase = phrase](Runtime& runtime) {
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
  on_each_transport(3, with_replica({}, body), kSmallBuckets);
}

TEST_CASE("A rank that has exited fails the pass, and leaves no gradient to step on") {
  early_and_late({}, [](Runtime& runtime, Reducer& reducer, Replica& own) {
    if (runtime.rank() == 2) return;
    expect_error(ErrorCode::peer_lost, {"has exited"}, [&] { own.backward(0); });
    EXPECT(!reducer.has_gradient(own.optimizer, 4));
    expect_error(ErrorCode::peer_lost, {}, [&] { reducer.begin_step(own.optimizer); });
  });
}

TEST_CASE("The reducer rejects bad arguments, and stays usable") {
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

}  // namespace
}  // namespace roundel::test

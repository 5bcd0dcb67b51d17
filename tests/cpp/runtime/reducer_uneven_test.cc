// The reducer when ranks differ: unused parameters, skipped or failed passes, and joins.
#include <barrier>

#include "replica.h"

namespace roundel::test {
namespace {

TEST_CASE(
    "A parameter that one rank has not used counts as zeros, and an unused one is untouched") {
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
  on_each_transport(3, body, kSmallBuckets);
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
  on_each_transport(3, with_replica({}, body), kSmallBuckets);
}

TEST_CASE("Training continues while a rank has joined, and restarts on all ranks afterwards") {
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

}  // namespace
}  // namespace roundel::test

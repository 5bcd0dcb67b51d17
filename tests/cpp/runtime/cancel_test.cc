#include <atomic>
#include <cstring>

#include "support/catch.h"
#include "support/exercise.h"
#include "support/layouts.h"

namespace roundel::test {
namespace {

/// Rank 0 cancels and overwrites its tensors, and only then do the others submit.
void cancel_before_the_others(Runtime& runtime, const Exercise& exercise, int set) {
  const Attempt attempt(runtime, exercise);
  if (runtime.rank() != 0) {
    barrier(runtime, set);
    attempt.check(runtime.run(attempt.request()));
    barrier(runtime);
    return;
  }
  const Handle handle = runtime.submit(attempt.request());
  if (exercise.salt % 2 == 1) {  // So that it is announced first.
    handle.poll();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  EXPECT(handle.cancel());
  std::vector<Tensor> tensors;
  for (const auto& [input, output] : attempt.request().operands) {
    tensors.push_back(input);
    if (output) tensors.push_back(*output);
  }
  const auto sevens = [](const Tensor& tensor) { return Values(values_of(tensor).size(), 7); };
  for (const Tensor& tensor : tensors) fill(tensor, sevens(tensor));
  barrier(runtime, set);
  barrier(runtime);
  for (const Tensor& tensor : tensors) EXPECT(values_of(tensor) == sevens(tensor));
  expect_error(ErrorCode::invalid_argument, {"cancelled"}, [&] { handle.wait(); });
}

TEST_CASE("A cancelled operation leaves its tensors alone, and late ranks get their results") {
  on_each_transport(3, [](Runtime& runtime) {
    const int set = runtime.open_process_set(0, {0, 1, 2});
    int salt = 0;
    for (const Collective collective : kDataCollectives) {
      for (const Placement placement : kAllPlacements) {
        const Exercise exercise{.collective = collective, .placement = placement, .salt = ++salt};
        cancel_before_the_others(runtime, exercise, set);
      }
      ++salt;
    }
    cancel_before_the_others(runtime, {.rows = 30000, .salt = 1}, set);
  });
}

TEST_CASE("A cancelled operation keeps the memory layout that it has announced") {
  on_each_transport(2, [](Runtime& runtime) {
    const Array transposed(DType::float32, {2, 3}, {1, 2, 3, 4, 5, 6}, {1, 2});
    const Request request{
        .operands = {in_place(transposed.tensor())}, .name = "t", .op = ReduceOp::sum};
    if (runtime.rank() == 0) {
      const Handle handle = runtime.submit(request);
      barrier(runtime);
      EXPECT(handle.cancel());
      fill(transposed.tensor(), Values(6, 0));
    } else {
      barrier(runtime);
    }
    barrier(runtime);
    if (runtime.rank() == 1) EXPECT(result_of(runtime.run(request)) == Values{2, 4, 6, 8, 10, 12});
    barrier(runtime);
  });
}

TEST_CASE("Cancelling releases the name, the hooks and the memory, and ends other waits") {
  on_each_transport(2, [](Runtime& runtime) {
    if (runtime.rank() == 1) {
      barrier(runtime);
      for (const double sum : {11, 12}) {
        EXPECT(result_of(runtime.run(sum_request(10, "loss"))) == Values{sum});
      }
      return;
    }
    Request request = sum_request(1, "loss");
    const std::weak_ptr<void> memory = request.keep_alive;
    const auto calls = std::make_shared<std::atomic<int>>(0);
    request.hooks.completed = [calls](const Error* /*error*/) { ++*calls; };
    const Handle handle = runtime.submit(std::move(request));
    on_threads(2, [&](int thread) {
      if (thread == 0)
        return expect_error(ErrorCode::invalid_argument, {"cancelled"}, [&] { handle.wait(); });
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      EXPECT(handle.cancel());
    });
    EXPECT(memory.expired() && calls.use_count() == 1 && handle.poll());
    const Handle second = runtime.submit(sum_request(2, "loss"));
    barrier(runtime);
    EXPECT(result_of(second) == Values{12});
    EXPECT(!second.cancel() && result_of(second) == Values{12} && *calls == 0);
  });
}

TEST_CASE("An input that is not ready cannot be cancelled") {
  on_each_transport(1, [](Runtime& runtime) {
    std::atomic<bool> is_ready = false;
    Request request = sum_request(1);
    request.hooks.input_ready = [&] { return is_ready.load(); };
    const Handle handle = runtime.submit(std::move(request));
    EXPECT(!handle.cancel());
    is_ready = true;
    EXPECT(result_of(handle) == Values{1});
  });
}

TEST_CASE("Cancelling may race with the match") {
  on_each_transport(2, [](Runtime& runtime) {
    for (int step = 0; step < 60; ++step) {
      const Attempt attempt(runtime, {.rows = step % 3 == 0 ? 9000 : 3, .salt = step});
      const Handle handle = runtime.submit(attempt.request());
      handle.poll();
      std::this_thread::sleep_for(std::chrono::microseconds(5 * step));
      if (runtime.rank() != step % 2 || !handle.cancel()) attempt.check(handle);
    }
    barrier(runtime);
  });
}

}  // namespace
}  // namespace roundel::test

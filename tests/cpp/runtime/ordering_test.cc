#include <atomic>
#include <random>

#include "support/catch.h"
#include "support/exercise.h"
#include "support/layouts.h"

namespace roundel::test {
namespace {

TEST_CASE("Named operations match in any order, and unnamed ones in order of submission") {
  on_all_sizes([](Runtime& runtime) {
    std::mt19937 random(runtime.rank());
    std::vector<Exercise> exercises;
    for (int i = 0; i < 16; ++i) {
      exercises.push_back({.collective = kDataCollectives[i % kDataCollectives.size()],
                           .rows = 2,
                           .name = i < 12 ? std::to_string(i) : "",
                           .salt = i});
    }
    std::shuffle(exercises.begin(), exercises.end(), random);
    int unnamed = 0;
    for (Exercise& exercise : exercises) {
      if (exercise.name.empty()) exercise = {.rows = 1 + (unnamed % 2), .salt = unnamed++};
    }
    perform_together(runtime, exercises);
  });
}

TEST_CASE("Neighbouring operations are fused only if they are compatible") {
  const RankBody body = [](Runtime& runtime) {
    std::vector<Exercise> exercises;
    for (const Collective collective : kDataCollectives) {
      for (int i = 0; i < 6; ++i) {
        exercises.push_back({.collective = collective,
                             .dtypes = {i % 2 == 0 ? DType::uint8 : DType::boolean},
                             .rows = i + 1,
                             .op = i < 3 ? ReduceOp::sum : ReduceOp::min,
                             .root = i / 4,
                             .placement = kAllPlacements[i % 4],
                             .salt = i});
      }
    }
    perform_together(runtime, exercises);
  };
  on_each_transport(3, body, {kLongBatchDelay});
}

TEST_CASE("Several threads submit and wait at once") {
  on_each_transport(3, [](Runtime& runtime) {
    on_threads(3, [&](int thread) {
      for (int step = 0; step < 15; ++step) {
        const Request request = sum_request(step + thread, std::to_string(thread));
        const int manner = (step + thread + runtime.rank()) % 3;
        const Handle handle = manner == 0 ? runtime.run(request) : runtime.submit(request);
        if (manner == 1) sleep_until([&] { return handle.poll(); });
        EXPECT(result_of(handle) == Values{3.0 * (step + thread)});
      }
    });
  });
}

TEST_CASE("Several threads wait for one operation") {
  on_each_transport(2, [](Runtime& runtime) {
    for (int step = 0; step < 5; ++step) {
      const Handle handle = runtime.submit(sum_request(step, "shared"));
      on_threads(3, [&](int) { EXPECT(result_of(handle) == Values{2.0 * step}); });
    }
  });
}

TEST_CASE("A name cannot be used twice at once, and an output cannot be read early") {
  on_each_transport(2, [](Runtime& runtime) {
    if (runtime.rank() == 1) barrier(runtime);
    const Handle first = runtime.submit(sum_request(1, "twice"));
    expect_error(ErrorCode::invalid_argument, {"'twice' is already in flight"},
                 [&] { runtime.submit(sum_request(5, "twice")); });
    if (runtime.rank() == 0) {
      EXPECT(!first.poll());
      expect_error(ErrorCode::invalid_argument, {"not complete"}, [&] { first.output(); });
      barrier(runtime);
    }
    EXPECT(result_of(first) == Values{2});
    expect_error(ErrorCode::invalid_argument, {"no operand 1"}, [&] { first.output(1); });
    EXPECT(result_of(runtime.run(sum_request(2, "twice"))) == Values{4});
  });
}

TEST_CASE("Announcements may be longer than an outbox, on some ranks or on all") {
  const RankBody body = [](Runtime& runtime) {
    for (const char letter : {'a', 'b'}) {
      if (letter == 'b' && runtime.rank() != 1) barrier(runtime);
      std::vector<Handle> handles;
      handles.reserve(120);
      for (int i = 0; i < 120; ++i) {
        handles.push_back(runtime.submit(sum_request(i, std::string(4000 - i, letter))));
      }
      if (letter == 'b' && runtime.rank() == 1) barrier(runtime);
      for (int i = 0; i < 120; ++i) EXPECT(result_of(handles[i]) == Values{3.0 * i});
    }
  };
  on_each_transport(3, body, {kLongBatchDelay});
}

TEST_CASE("Ranks fuse in one order, though an old operation is new to some of them") {
  const RankBody body = [](Runtime& runtime) {
    for (int step = 0; step < 3; ++step) {
      if (runtime.rank() != 0) barrier(runtime);
      const Handle older = runtime.submit(sum_request(1, "older"));
      if (runtime.rank() == 0) barrier(runtime);
      const Handle newer = runtime.submit(sum_request(10, "newer"));
      EXPECT(result_of(older) == Values{2} && result_of(newer) == Values{20});
    }
  };
  on_each_transport(2, body, {kLongBatchDelay});
}

TEST_CASE("No rank leaves a barrier before all have entered it") {
  std::atomic<int> arrivals = 0;
  on_each_transport(4, [&](Runtime& runtime) {
    for (int round = 0; round < 5; ++round) {
      const int ticket = arrivals++;
      barrier(runtime);
      EXPECT(arrivals >= (ticket / 4 + 1) * 4);
    }
  });
}

}  // namespace
}  // namespace roundel::test

#include "support/catch.h"
#include "support/exercise.h"
#include "support/layouts.h"

namespace roundel::test {
namespace {

TEST_CASE("Every collective runs in a process set, whose roots are ranks of the job") {
  on_each_transport(4, [](Runtime& runtime) {
    const int set = runtime.add_process_set({3, 0, 2});
    if (runtime.rank() == 1) {
      expect_error(ErrorCode::invalid_argument, {"rank 1 is not in", "[0, 2, 3]"},
                   [&] { barrier(runtime, set); });
      return;
    }
    for (const Collective collective : kDataCollectives) {
      perform(runtime,
              {.collective = collective, .root = 2, .process_set = set, .members = {0, 2, 3}});
    }
  });
}

TEST_CASE("Overlapping process sets do not hold each other up") {
  on_each_transport(3, [](Runtime& runtime) {
    const std::vector<std::vector<int>> pairs{{0, 1}, {1, 2}, {0, 2}};
    std::vector<int> ids;
    for (const auto& pair : pairs) ids.push_back(runtime.add_process_set(pair));
    // Each rank starts with the set in which its partner starts last.
    std::vector<Exercise> exercises;
    for (const int index : {runtime.rank(), (runtime.rank() + 2) % 3}) {
      exercises.push_back({.name = "same", .process_set = ids[index], .members = pairs[index]});
    }
    for (int step = 0; step < 5; ++step) perform_together(runtime, exercises);
  });
}

TEST_CASE("Process sets come and go while work is in flight") {
  on_each_transport(3, [](Runtime& runtime) {
    on_threads(2, [&](int thread) {
      for (int step = 0; step < 6; ++step) {
        if (thread == 0) {
          perform_together(runtime, {{.salt = step}, {.collective = Collective::allgather}});
          continue;
        }
        const int outsider = step % 3;
        const int set = runtime.add_process_set({(outsider + 1) % 3, (outsider + 2) % 3});
        EXPECT(set == step + 1);
        std::vector<Handle> handles;
        if (runtime.rank() != outsider) {
          handles.push_back(runtime.submit(sum_request(step, "by all", set)));
          handles.push_back(runtime.submit(sum_request(0, std::to_string(runtime.rank()), set)));
        }
        runtime.remove_process_set(set);
        expect_error(ErrorCode::invalid_argument, {"removed"}, [&] { barrier(runtime, set); });
        if (handles.empty()) continue;
        EXPECT(result_of(handles[0]) == Values{2.0 * step});
        expect_error(ErrorCode::invalid_argument, {"removed"}, [&] { handles[1].wait(); });
      }
    });
  });
}

TEST_CASE("A bad process set is refused, and uses up no id") {
  on_each_transport(2, [](Runtime& runtime) {
    const auto refuses = [&](const std::vector<int>& ranks, ErrorCode code, const char* phrase) {
      expect_error(code, {phrase}, [&] { runtime.add_process_set(ranks); });
    };
    refuses({}, ErrorCode::invalid_argument, "at least one");
    refuses({0, 2}, ErrorCode::invalid_argument, "rank 2 is not among");
    refuses({-1}, ErrorCode::invalid_argument, "rank -1 is not among");
    refuses({1, 1}, ErrorCode::invalid_argument, "twice");
    refuses({1, 0}, ErrorCode::invalid_argument, "already");
    refuses({runtime.rank()}, ErrorCode::mismatch, "the list of ranks");
    for (const int id : {kWorld, 1}) {
      expect_error(ErrorCode::invalid_argument, {"process set"},
                   [&] { runtime.remove_process_set(id); });
    }
    EXPECT(runtime.add_process_set({1}) == 1);
    if (runtime.rank() == 1) EXPECT(result_of(runtime.run(sum_request(4, "", 1))) == Values{4});
  });
}

}  // namespace
}  // namespace roundel::test

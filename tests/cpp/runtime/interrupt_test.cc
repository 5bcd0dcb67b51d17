#include <atomic>

#include "support/catch.h"
#include "support/exercise.h"
#include "support/layouts.h"

namespace roundel::test {
namespace {

struct Interruption {};

/// Rank 0 is interrupted in `first`, while rank 1 does nothing. Then both run `then`.
void interrupt_once(const RankBody& first, const RankBody& then) {
  std::vector<Config> configs = thread_configs(2);
  bool is_armed = false;
  std::atomic<bool> was_interrupted = false;
  configs[0].check_interrupt = [&] {
    if (std::exchange(is_armed, false)) throw Interruption{};
  };
  on_threads(2, [&](int rank) {
    Runtime runtime(configs[rank]);
    if (rank == 0) {
      is_armed = true;
      try {
        first(runtime);
      } catch (const Interruption&) {
        was_interrupted = true;
      }
    }
    sleep_until([&] { return was_interrupted.load(); });
    then(runtime);
  });
}

TEST_CASE("An interrupted wait leaves its operation in flight") {
  std::optional<Handle> handle;
  interrupt_once(
      [&](Runtime& runtime) {
        handle = runtime.submit(sum_request(1));
        handle->wait();
      },
      [&](Runtime& runtime) {
        EXPECT(result_of(runtime.rank() == 0 ? *handle : runtime.submit(sum_request(2))) ==
               Values{3});
      });
}

TEST_CASE("An interrupted join is resumed, not counted twice") {
  interrupt_once([](Runtime& runtime) { runtime.join(); },
                 [](Runtime& runtime) {
                   if (runtime.rank() == 1) perform(runtime, {.joined = {0}});
                   EXPECT(runtime.join() == 1);
                   perform(runtime, {});
                 });
}

TEST_CASE("An interrupted change to the process sets must be repeated before any other") {
  interrupt_once([](Runtime& runtime) { runtime.add_process_set({0}); },
                 [](Runtime& runtime) {
                   if (runtime.rank() == 0) {
                     expect_error(ErrorCode::invalid_argument, {"interrupted"},
                                  [&] { runtime.add_process_set({1}); });
                   }
                   EXPECT(runtime.add_process_set({0}) == 1);
                   EXPECT(runtime.add_process_set({1}) == 2);
                 });
}

TEST_CASE("Start-up can be interrupted") {
  for (Config& config : thread_configs(2)) {
    config.check_interrupt = [] { throw Interruption{}; };
    CHECK_THROWS_AS(Runtime(config), Interruption);
  }
}

}  // namespace
}  // namespace roundel::test

// One rank of a job that starts and takes one sum. Under emulation, the whole conformance suite is
// too slow to run for each way in which the start can go.
#include <fmt/core.h>

#include "support/exercise.h"

int main() {  // NOLINT(bugprone-exception-escape): that fails the test too.
  try {
    roundel::Runtime runtime(roundel::Config{});
    roundel::test::perform(runtime, {.rows = 4000, .columns = 1});
    // Only this connects ranks whose local ranks differ.
    if (runtime.size() > 2) {
      roundel::test::perform(runtime, {.collective = roundel::Collective::alltoall});
    }
    if (runtime.rank() == 0) fmt::print("conforms\n");
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "failed: {}\n", error.what());
    return 1;
  }
}

#include <dirent.h>

#include "base/process.h"
#include "support/catch.h"
#include "support/exercise.h"
#include "support/layouts.h"

namespace roundel::test {
namespace {

int open_descriptors() {
  DIR* folder = opendir("/proc/self/fd");
  int count = 0;
  while (readdir(folder) != nullptr) ++count;
  closedir(folder);
  return count;
}

TEST_CASE("The rendezvous rejects a wrong secret, and continues") {
  const std::vector<Config> configs = thread_configs(2);
  on_threads(2, [&](int rank) {
    if (rank == 1) {
      Config intruder = configs[1];
      intruder.settings["ROUNDEL_SECRET"] = random_token();
      expect_error(ErrorCode::peer_lost, {"ROUNDEL_SECRET"},
                   [&] { const Runtime runtime(intruder); });
    }
    Runtime runtime(configs[rank]);
    perform(runtime, {});
  });
}

TEST_CASE("A rank that never starts is named") {
  for (const int rank : {0, 1}) {
    Config config = thread_configs(2)[rank];
    config.settings["ROUNDEL_START_TIMEOUT"] = "0.1";
    expect_error(ErrorCode::peer_lost, {rank == 0 ? "rank 1" : "rank 0", "ROUNDEL_START_TIMEOUT"},
                 [&] { const Runtime runtime(config); });
  }
}

TEST_CASE("Ranks learn their local and cross ranks") {
  JobOptions options{.ranks = 3};
  options.rank_settings = [](int rank) {
    return SettingValues{{"ROUNDEL_HOST_ID", rank == 1 ? "b" : "a"}};
  };
  run_job(options, [](Runtime& runtime) {
    const std::vector<std::vector<int>> places{{0, 2, 0, 2}, {0, 1, 1, 2}, {1, 2, 0, 1}};
    EXPECT(places[runtime.rank()] == std::vector{runtime.local_rank(), runtime.local_size(),
                                                 runtime.cross_rank(), runtime.cross_size()});
    EXPECT(!runtime.is_homogeneous());
  });
}

TEST_CASE("Jobs can follow each other without leaking descriptors") {
  const auto job = [] { run_job({.ranks = 2}, [](Runtime& runtime) { barrier(runtime); }); };
  job();
  const int before = open_descriptors();
  for (int repeat = 0; repeat < 3; ++repeat) job();
  CHECK(open_descriptors() == before);
}

}  // namespace
}  // namespace roundel::test

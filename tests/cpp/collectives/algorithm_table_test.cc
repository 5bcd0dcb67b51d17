// Tests that take their algorithms from the table, so that they cover a new row with no change.
#include "collectives/algorithm_table.h"

#include "collectives/selector.h"
#include "runtime/startup/settings.h"
#include "support/catch.h"
#include "support/exercise.h"
#include "support/layouts.h"

namespace roundel::test {
namespace {

/// Runs a collective with every placement of its tensors, on `rows` values of float64.
RankBody with_every_placement(Collective collective, std::int64_t rows) {
  return [=](Runtime& runtime) {
    for (int salt = 0; const Placement placement : kAllPlacements) {
      ++salt;
      perform(runtime, {.collective = collective,
                        .dtypes = {DType::float64},
                        .rows = rows,
                        .columns = 1,
                        .root = salt % runtime.size(),
                        .placement = placement,
                        .salt = salt});
    }
  };
}

TEST_CASE("Settings and tuning files can name every algorithm that competes", "[algorithms]") {
  const std::map<Tunable, std::string> variables{
      {Tunable::allreduce, "ROUNDEL_ALLREDUCE"},
      {Tunable::cross_allreduce, "ROUNDEL_CROSS_ALLREDUCE"},
      {Tunable::cross_broadcast, "ROUNDEL_CROSS_BROADCAST"}};
  for (const Algorithm& algorithm : algorithm_table()) {
    if (!variables.contains(algorithm.tunable)) continue;
    const std::string name(algorithm.name);
    CAPTURE(name);
    const CollectiveInfo collective{.pattern = algorithm.pattern,
                                    .bytes = 64,
                                    .ranks = 4,
                                    .hosts = algorithm.tunable == Tunable::allreduce ? 1 : 2,
                                    .is_broadcast = algorithm.tunable == Tunable::cross_broadcast};
    const Selector forced(read_settings({{variables.at(algorithm.tunable), name}}));
    CHECK((&forced.choose(collective) == &algorithm) == algorithm.can_run(collective));
    CHECK(parse_tuning(forced.table(), "printed").front().algorithm == &algorithm);
  }
}

TEST_CASE("Every allreduce algorithm for one host is right", "[algorithms]") {
  constexpr std::int64_t kMoreThanAnOutbox = 50001;
  const RankBody with_a_joined_rank = [](Runtime& runtime) {
    if (runtime.rank() != 0) {
      for (const ReduceOp op : kAllOps) {
        perform(runtime, {.dtypes = {DType::bfloat16, DType::int16}, .op = op, .joined = {0}});
      }
    }
    runtime.join();
  };
  for (const std::string& algorithm : algorithm_names(Tunable::allreduce)) {
    CAPTURE(algorithm);
    const JobOptions job{.ranks = 3, .settings = {{"ROUNDEL_ALLREDUCE", algorithm}}};
    run_job(job, with_every_placement(Collective::allreduce, kMoreThanAnOutbox));
    run_job(job, with_a_joined_rank);
  }
}

TEST_CASE("Every algorithm between hosts is right for a message of many chunks", "[algorithms]") {
  const auto check = [](Tunable tunable, const char* variable, Collective collective) {
    constexpr std::int64_t kTooManyToBeEager = 2501;
    for (const std::string& algorithm : algorithm_names(tunable)) {
      CAPTURE(algorithm);
      on_hosts("abcab", with_every_placement(collective, kTooManyToBeEager),
               {{"ROUNDEL_CHUNK_BYTES", "4K"}, {variable, algorithm}});
    }
  };
  check(Tunable::cross_allreduce, "ROUNDEL_CROSS_ALLREDUCE", Collective::allreduce);
  check(Tunable::cross_broadcast, "ROUNDEL_CROSS_BROADCAST", Collective::broadcast);
}

}  // namespace
}  // namespace roundel::test

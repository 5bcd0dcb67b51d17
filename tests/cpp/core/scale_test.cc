// What a step costs each rank as the job grows.
#include <fmt/core.h>

#include <bit>

#include "core/census.h"
#include "support/catch.h"

namespace roundel::test {
namespace {

void print_census(const CensusOptions& options) {
  constexpr std::string_view kRow = "{:<11}{:>7}{:>10}{:>9}{:>9}{:>10}{:>10}{:>10}{:>9}{:>8}\n";
  const std::vector<StepCost> costs = take_census(options);
  fmt::print("\n{} ranks on {} hosts\n{:<18}{:^28}{:^30}\n", options.hosts * options.ranks_per_host,
             options.hosts, "", "negotiation", "data");
  fmt::print(kRow, "step", "rounds", "messages", "out", "in", "messages", "out", "in", "streams",
             "KiB");
  for (const auto& [step, rounds, traffic, resident_bytes] : costs) {
    const auto& [talk, data, streams] = traffic;
    fmt::print(kRow, step, rounds, talk.messages, talk.bytes_out, talk.bytes_in, data.messages,
               data.bytes_out, data.bytes_in, streams, resident_bytes >> 10);
  }
  (void)std::fflush(stdout);
}

TEST_CASE("The census of jobs of up to 1,024 ranks", "[.census]") {
  for (const auto& [hosts, ranks_per_host] :
       {std::pair{2, 8}, {8, 8}, {32, 8}, {128, 8}, {257, 2}, {1024, 1}}) {
    DYNAMIC_SECTION(hosts << "x" << ranks_per_host) { print_census({hosts, ranks_per_host}); }
  }
}

}  // namespace
}  // namespace roundel::test

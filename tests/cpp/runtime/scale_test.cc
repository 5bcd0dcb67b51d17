// What a step costs each rank as the job grows.
#include <fmt/core.h>

#include <bit>
#include <vector>

#include "support/catch.h"
#include "support/census.h"

namespace roundel::test {
namespace {

/// Checks bounds that hold however operations are split into rounds, and that grow only with the
/// logarithm of the number of hosts.
void check_step_costs(const CensusOptions& options) {
  const std::int64_t depth = std::bit_width(options.hosts - 1U);
  // In an uneven tree, a host sends to two others at some levels.
  const std::int64_t partners = std::has_single_bit(options.hosts + 0U) ? depth : 2 * depth;
  std::vector<StepCost> costs;
  take_census(options, [&](const StepCost& cost) { costs.push_back(cost); });
  REQUIRE(costs.size() == 7);
  for (const auto& [step, rounds, traffic, resident_bytes] : costs) {
    CAPTURE(options.hosts, step);
    const auto& [negotiation, data, streams] = traffic;
    const std::int64_t exchanges = rounds + (step == "checked" ? 1 : 0);
    const bool is_single = step == "small" || step == "checked" || step == "large";
    const std::int64_t per_tensor = step == "first" ? 120 : step == "same order" ? 8 : 20;
    const std::int64_t longest = 128 + (is_single ? 0 : kCensusTensors * per_tensor);
    CHECK(negotiation.messages <= exchanges * partners);
    CHECK(negotiation.bytes_out <= exchanges * partners * longest);
    CHECK(negotiation.bytes_in <= exchanges * depth * longest);
    if (step == "small") CHECK(data.messages == 0);
    if (step != "large") continue;
    CHECK(data.messages <= 2 * partners);
    CHECK(data.bytes_out <= 23 * options.large_bytes / 10);
    CHECK(streams <= 4 * partners);
  }
}

TEST_CASE("What a step costs any rank grows only with the logarithm of the hosts") {
  check_step_costs({2, 8, 64 << 10});
  check_step_costs({19, 1, 64 << 10});
  check_step_costs({32, 2, 64 << 10});
}

void print_step_costs(const CensusOptions& options) {
  constexpr std::string_view kRow = "{:<11}{:>7}{:>10}{:>9}{:>9}{:>10}{:>10}{:>10}{:>9}{:>8}\n";
  fmt::print("\n{} ranks on {} hosts\n{:<18}{:^28}{:^30}\n", options.hosts * options.ranks_per_host,
             options.hosts, "", "negotiation", "data");
  fmt::print(kRow, "step", "rounds", "messages", "out", "in", "messages", "out", "in", "streams",
             "KiB");
  take_census(options, [&](const StepCost& cost) {
    const auto& [negotiation, data, streams] = cost.traffic;
    fmt::print(kRow, cost.step, cost.rounds, negotiation.messages, negotiation.bytes_out,
               negotiation.bytes_in, data.messages, data.bytes_out, data.bytes_in, streams,
               cost.resident_bytes >> 10);
    (void)std::fflush(stdout);
  });
}

TEST_CASE("The census of jobs of up to 1,024 ranks", "[.census]") {
  for (const auto& [hosts, ranks_per_host] :
       {std::pair{2, 8}, {16, 8}, {32, 8}, {128, 8}, {65, 1}, {1024, 1}}) {
    DYNAMIC_SECTION(hosts << "x" << ranks_per_host) { print_step_costs({hosts, ranks_per_host}); }
  }
}

}  // namespace
}  // namespace roundel::test

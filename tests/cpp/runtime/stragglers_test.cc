#include "runtime/diagnostics/stragglers.h"

#include "support/catch.h"

namespace roundel::test {
namespace {

/// The ranks that are `idle` finish no operation.
std::vector<int> stragglers_by_share(const std::vector<double>& waiting_shares,
                                     const std::set<int>& idle = {}) {
  std::map<int, Rates> rates;
  for (int rank = 0; rank < std::ssize(waiting_shares); ++rank) {
    rates[rank] = {.operations_per_second = idle.contains(rank) ? 0.0 : 1.0,
                   .waiting_share = waiting_shares[rank]};
  }
  return Stragglers::among(rates).ranks;
}

TEST_CASE("A straggler is a rank that waits far less than the median rank") {
  CHECK(stragglers_by_share({0.4, 0.01, 0.4}) == std::vector{1});
  CHECK(stragglers_by_share({0.0, 0.0, 0.3, 0.3}) == std::vector{0, 1});
  CHECK(stragglers_by_share({0.1, 0.0}).empty());
  CHECK(stragglers_by_share({0.9, 0.6, 0.9}).empty());
  CHECK(stragglers_by_share({0.5, 0.0, 0.0}).empty());
  CHECK(stragglers_by_share({}).empty());
}

TEST_CASE("An idle rank is a straggler only if the others are stalled") {
  CHECK(stragglers_by_share({0.4, 0.4, 0.0}, {2}).empty());
  CHECK(stragglers_by_share({1.0, 1.0, 0.0}, {0, 1, 2}) == std::vector{2});
}

TEST_CASE("The step rate is over whole steps") {
  const Counters earlier{.time = 10, .last_step_time = 8, .steps = 2, .peer_wait_seconds = 1};
  const Counters later{.time = 20, .last_step_time = 20, .steps = 5, .peer_wait_seconds = 6};
  CHECK(Rates::between(earlier, later).steps_per_second == 0.25);
  CHECK(Rates::between(earlier, later).waiting_share == 0.5);
  CHECK(Rates::between(later, later).steps_per_second == 0);
}

}  // namespace
}  // namespace roundel::test

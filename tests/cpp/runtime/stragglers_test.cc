#include "runtime/diagnostics/stragglers.h"

#include "support/catch.h"

namespace roundel::test {
namespace {

/// The ranks that are `idle` finish no operation. Each rank has used the global process set long
/// ago, and since then the set whose first member `first_members` gives, by default rank 0.
std::vector<int> stragglers_by_share(const std::vector<double>& waiting_shares,
                                     const std::set<int>& idle = {},
                                     std::map<int, int> first_members = {}) {
  std::vector<RankCounters> answers;
  for (int rank = 0; rank < std::ssize(waiting_shares); ++rank) {
    const std::int64_t operations = idle.contains(rank) ? 5 : 6;
    answers.push_back(
        {.rank = rank,
         .earlier = {.operations = 5},
         .totals = {.time = 1, .operations = operations, .peer_wait_seconds = waiting_shares[rank]},
         .sets = {{0, 0}, {first_members[rank], operations - 1}}});
  }
  return Stragglers::among(answers).ranks;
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

TEST_CASE("A rank is compared only with the ranks that it works with") {
  CHECK(stragglers_by_share({0.7, 0.0, 0.7, 0.7, 0.0, 0.0}, {}, {{4, 4}, {5, 4}}) ==
        std::vector{1});
  CHECK(stragglers_by_share({0.0, 0.0, 0.7, 0.0}, {}, {{2, 2}, {3, 2}}) == std::vector{3});
}

TEST_CASE("The step rate is over whole steps") {
  const Counters earlier{.time = 10, .last_step_time = 8, .steps = 2, .peer_wait_seconds = 1};
  const Counters later{.time = 20, .last_step_time = 20, .steps = 5, .peer_wait_seconds = 6};
  CHECK(Rates::between(earlier, later).steps_per_second == 0.25);
  CHECK(Rates::between(earlier, later).waiting_share == 0.5);
  CHECK(Rates::between(later, later).steps_per_second == 0);
}

TEST_CASE("The step rate falls as soon as a step is overdue") {
  const auto rate_at = [](double time) {
    const Counters later{.time = time, .last_step_time = 4, .last_step_seconds = 1, .steps = 4};
    return Rates::between({}, later).steps_per_second;
  };
  CHECK(rate_at(5) == 1);
  CHECK(rate_at(9) == 0.5);
}

TEST_CASE("Steps that are longer than the window have a rate until they stop") {
  const auto rate_at = [](double time) {
    Counters reading{.time = time - 10, .last_step_time = 64, .last_step_seconds = 32, .steps = 2};
    const Counters earlier = reading;
    reading.time = time;
    return Rates::between(earlier, reading).steps_per_second;
  };
  CHECK(rate_at(90) == 1.0 / 32);
  CHECK(rate_at(130) == 0);
}

}  // namespace
}  // namespace roundel::test

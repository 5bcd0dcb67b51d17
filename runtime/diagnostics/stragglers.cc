#include "runtime/diagnostics/stragglers.h"

#include <algorithm>

#include "runtime/watchdog/stall_messages.h"

namespace roundel {
namespace {

/// A straggler waits less than half as much as the median rank, and at least this much less.
constexpr double kLeastDifference = 0.15;
/// A single long wait, as for a checkpoint, can touch two periods but not three.
constexpr int kPeriodsInARow = 3;
constexpr Seconds kShortestPeriod{0.1};

/// Each rank's share of time spent waiting, by rank.
using WaitingShares = std::map<int, double>;

/// Groups the ranks that process sets in use connect, directly or through other ranks. Only those
/// can wait for each other.
std::map<int, WaitingShares> groups_of(const std::vector<RankCounters>& answers) {
  // A union-find forest, in which a root has no entry.
  std::map<int, int> parents;
  const auto root_of = [&](int rank) {
    while (parents.contains(rank)) rank = parents[rank];
    return rank;
  };
  const auto is_active = [](const RankCounters& answer) {
    return answer.totals.operations > answer.earlier.operations;
  };
  const bool is_job_stalled = std::ranges::none_of(answers, is_active);
  for (const RankCounters& answer : answers) {
    for (const SetUse& use : answer.sets) {
      const bool is_in_use = use.operation >= answer.earlier.operations + answer.earlier.failures;
      const int own = root_of(answer.rank);
      const int other = root_of(use.first_member);
      if ((is_in_use || is_job_stalled) && own != other) {
        parents[std::max(own, other)] = std::min(own, other);
      }
    }
  }
  std::map<int, WaitingShares> groups;
  for (const RankCounters& answer : answers) {
    // A rank that takes no part in the others' work does not wait either.
    if (!is_job_stalled && !is_active(answer)) continue;
    groups[root_of(answer.rank)][answer.rank] = answer.rates().waiting_share;
  }
  return groups;
}

double median_of(const WaitingShares& group) {
  std::vector<double> shares;
  shares.reserve(group.size());
  for (const auto& [rank, share] : group) shares.push_back(share);
  std::ranges::sort(shares);
  return shares[shares.size() / 2];
}

}  // namespace

Stragglers Stragglers::among(const std::vector<RankCounters>& answers) {
  Stragglers found{{}, 1};
  for (const auto& [root, group] : groups_of(answers)) {
    const double median = median_of(group);
    for (const auto& [rank, share] : group) {
      if (share >= std::min(median / 2, median - kLeastDifference)) continue;
      found.ranks.push_back(rank);
      found.median_waiting_share = std::min(found.median_waiting_share, median);
    }
  }
  std::ranges::sort(found.ranks);
  return found;
}

Task<> StragglerMonitor::run() {
  const Seconds period = context_.settings.straggler_warning / kPeriodsInARow;
  while (true) {
    co_await reactor_.pause(std::max(period, kShortestPeriod));
    std::vector<RankCounters> answers = co_await collector_.collect();
    if (has_period_ended(answers)) end_period(std::move(answers));
  }
}

// A period lasts until it holds a whole step. A part of one may have no wait in it, or only a wait.
bool StragglerMonitor::has_period_ended(const std::vector<RankCounters>& answers) {
  return std::ranges::any_of(answers, [this](const RankCounters& answer) {
    const Counters& now = answer.totals;
    const Counters& start = at_start_[answer.rank];
    return (now.steps > 0 ? now.steps - start.steps : now.operations - start.operations) >= 2;
  });
}

void StragglerMonitor::end_period(std::vector<RankCounters> answers) {
  WaitingShares shares;
  for (RankCounters& answer : answers) {
    answer.earlier = std::exchange(at_start_[answer.rank], answer.totals);
    shares[answer.rank] = answer.rates().waiting_share;
  }
  const Stragglers stragglers = Stragglers::among(answers);
  std::map<int, int> earlier = std::exchange(periods_, {});
  std::vector<int> to_name;
  double their_share = 0;
  for (const int rank : stragglers.ranks) {
    periods_[rank] = earlier[rank] + 1;
    if (periods_[rank] < kPeriodsInARow || !named_.insert(rank).second) continue;
    to_name.push_back(rank);
    their_share = std::max(their_share, shares[rank]);
  }
  if (to_name.empty()) return;
  const bool is_one = to_name.size() == 1;
  context_.log(LogLevel::warning,
               "{} {} for {} s or more. The median rank waits for its peers {:.0f}% of the time, "
               "but {} {:.0f}%. Run `roundel top` to compare the ranks, or `roundel timeline` to "
               "see where their time goes",
               name_ranks(context_.topology, to_name),
               is_one ? "has been a straggler" : "have been stragglers",
               context_.settings.straggler_warning.count(), 100 * stragglers.median_waiting_share,
               is_one ? "this one only" : "these at most", 100 * their_share);
}

}  // namespace roundel

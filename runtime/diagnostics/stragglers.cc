#include "runtime/diagnostics/stragglers.h"

#include <algorithm>

#include "runtime/watchdog/stall_messages.h"

namespace roundel {
namespace {

/// A straggler waits less than half as much as the median rank, and by this share of the time less.
constexpr double kLeastDifference = 0.15;
/// A single long wait, as for a checkpoint, can touch two periods but not three.
constexpr int kPeriodsInARow = 3;
constexpr Seconds kShortestPeriod{0.1};

}  // namespace

Stragglers Stragglers::among(const std::map<int, Rates>& rates) {
  // A rank that takes no part in the others' work does not wait either.
  const auto is_active = [](const auto& entry) { return entry.second.operations_per_second > 0; };
  const bool is_job_stalled = std::ranges::none_of(rates, is_active);
  std::vector<std::pair<double, int>> shares;
  for (const auto& entry : rates) {
    if (!is_job_stalled && !is_active(entry)) continue;
    shares.emplace_back(entry.second.waiting_share, entry.first);
  }
  if (shares.empty()) return {};
  std::ranges::sort(shares);
  const double median = shares[shares.size() / 2].first;
  std::vector<int> ranks;
  for (const auto& [share, rank] : shares) {
    if (share < std::min(median / 2, median - kLeastDifference)) ranks.push_back(rank);
  }
  std::ranges::sort(ranks);
  return {ranks, median};
}

Task<> StragglerMonitor::run() {
  const Seconds period = context_.settings.straggler_warning / kPeriodsInARow;
  while (true) {
    co_await reactor_.pause(std::max(period, kShortestPeriod));
    const std::vector<RankCounters> answers = co_await collector_.collect();
    if (has_period_ended(answers)) judge_period(answers);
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

void StragglerMonitor::judge_period(const std::vector<RankCounters>& answers) {
  std::map<int, Rates> rates;
  for (const RankCounters& answer : answers) {
    rates[answer.rank] =
        Rates::between(std::exchange(at_start_[answer.rank], answer.totals), answer.totals);
  }
  const Stragglers stragglers = Stragglers::among(rates);
  std::map<int, int> earlier = std::exchange(periods_, {});
  std::vector<int> to_name;
  double their_share = 0;
  for (const int rank : stragglers.ranks) {
    periods_[rank] = earlier[rank] + 1;
    if (periods_[rank] < kPeriodsInARow || !named_.insert(rank).second) continue;
    to_name.push_back(rank);
    their_share = std::max(their_share, rates[rank].waiting_share);
  }
  if (to_name.empty()) return;
  const bool is_one = to_name.size() == 1;
  context_.log(LogLevel::warning,
               "{} {} for {} s or more. The median rank waits for its peers {:.0f}% of the time, "
               "and {} {:.0f}%. `roundel top` shows all ranks, and `roundel timeline` where their "
               "time goes",
               name_ranks(context_.topology, to_name),
               is_one ? "has been a straggler" : "have been stragglers",
               context_.settings.straggler_warning.count(), 100 * stragglers.median_waiting_share,
               is_one ? "this one" : "these at most", 100 * their_share);
}

}  // namespace roundel

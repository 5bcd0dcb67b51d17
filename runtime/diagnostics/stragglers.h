// Finds the ranks that the others wait for.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "runtime/diagnostics/counter_collector.h"

namespace roundel {

struct Stragglers {
  /// Ranks that work in step all wait for the slowest, so a straggler is one that waits far less
  /// than the median of the ranks that it works with.
  static Stragglers among(const std::vector<RankCounters>& answers);

  std::vector<int> ranks;
  /// If the stragglers belong to independent groups, the lowest of those groups' medians.
  double median_waiting_share = 0;
};

/// Logs a warning, once for each rank that stays a straggler for ROUNDEL_STRAGGLER_WARNING. It runs
/// on rank 0's reactor.
class StragglerMonitor {
 public:
  StragglerMonitor(Reactor& reactor, const DiagnosticsContext& context, CounterCollector& collector)
      : reactor_(reactor), context_(context), collector_(collector) {}

  Task<> run();

 private:
  bool has_period_ended(const std::vector<RankCounters>& answers);
  void end_period(std::vector<RankCounters> answers);

  Reactor& reactor_;
  const DiagnosticsContext& context_;
  CounterCollector& collector_;
  /// Each rank's counters when the current period began.
  std::map<int, Counters> at_start_;
  /// For each straggler, how many periods in a row it has been one.
  std::map<int, int> periods_;
  std::set<int> named_;
};

}  // namespace roundel

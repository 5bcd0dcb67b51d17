#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "runtime/diagnostics/context.h"
#include "runtime/diagnostics/debug_protocol.h"
#include "runtime/diagnostics/recorder.h"

namespace roundel {

/// A rank's last use of a process set, or of its channel to one peer.
struct SetUse {
  int first_member = 0;
  /// How many operations the rank had submitted before that one.
  std::int64_t operation = 0;
};

/// One rank's answer to the `CounterCollector`.
struct RankCounters {
  Rates rates() const { return Rates::between(earlier, totals); }

  int rank = 0;
  /// A reading from a few seconds ago, and one from now.
  Counters earlier;
  Counters totals;
  std::vector<SetUse> sets{};
  /// Its oldest open operation, as the fields of `snapshot_json`.
  std::string activity_json{};
};

/// Gathers all ranks' counters on any one of them. It runs on the reactor.
///
/// The request travels down a tree: a rank splits the ranks that it answers for into a few ranges,
/// and asks the first rank of each range to answer for that range. So a rank opens only a few
/// connections, however large the job is. If a rank is slow to answer, the rest of its range is
/// asked without it.
class CounterCollector {
 public:
  CounterCollector(Reactor& reactor, const DiagnosticsContext& context, const Recorder& recorder)
      : reactor_(reactor), context_(context), recorder_(recorder) {}

  /// Keeps the readings for `RankCounters::earlier`. Call it several times a second.
  void sample();
  /// Returns the answers in the order of the ranks. A rank that does not answer in time has none.
  Task<std::vector<RankCounters>> collect();
  /// Answers another rank's request, whose argument is the end of this rank's range.
  Task<> serve(MessageSocket& parent, std::string argument);

 private:
  /// What the tasks that work on one request share.
  struct Query {
    Clock::time_point deadline;
    /// The encoded answers that have yet to be passed on. A rank may answer twice.
    std::vector<std::string> answers{};
  };

  /// Adds this rank's answer, and asks the ranks between it and `end`, exclusive.
  void answer_for(const std::shared_ptr<Query>& query, int end);
  void split_and_ask(const std::shared_ptr<Query>& query, int begin, int end);
  Task<> ask(std::shared_ptr<Query> query, int begin, int end);
  /// Asks the others in `begin`'s range, unless it answers soon.
  Task<> bypass_if_silent(std::shared_ptr<Query> query, int begin, int end,
                          std::shared_ptr<const bool> has_answered);

  Reactor& reactor_;
  const DiagnosticsContext& context_;
  const Recorder& recorder_;
  /// Oldest first.
  std::deque<Counters> readings_{Counters{}};
};

}  // namespace roundel

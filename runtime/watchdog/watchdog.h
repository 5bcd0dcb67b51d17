#pragma once

#include <map>
#include <optional>

#include "runtime/watchdog/survey.h"

namespace roundel {

/// Sees to it that no wait is silent. A rank that has been waiting pins its standing to the job's
/// board, and reads from the others' whom it is waiting for, and whether they will ever come.
///
/// It runs on whichever thread holds the engine. While operations end quickly, it sends nothing.
class Watchdog {
 public:
  Watchdog(const Context& context, std::function<Caller()> describe_caller);

  /// The one part that any thread may use.
  Waiters& waiters() { return waiters_; }
  /// How often it wants to `look`. More often does no harm.
  Clock::duration interval() const { return interval_; }
  /// Throws `stalled` for a deadlock, or once ROUNDEL_STALL_TIMEOUT has passed.
  void look(std::span<const std::shared_ptr<Team>> teams);
  /// Takes down this rank's standing, now that it waits for nothing.
  void relax() {
    if (!posted_.empty()) post({});
  }

 private:
  void post(const Standing& standing);
  const Standing* standing_of(int rank);
  void check_for_deadlock();
  void check_for_stall(const Stance& stance, Seconds waited);
  bool is_spokesman(const Stance& stance);

  const Context& context_;
  Board& board_;
  Seconds notable_;
  Clock::duration interval_;
  Waiters waiters_;
  Survey survey_;

  Clock::time_point last_look_{};
  /// Leaves out long gaps between looks, so that a job can be suspended.
  Seconds now_{0};
  std::string posted_;
  std::map<int, std::optional<Standing>> read_;
  std::uint64_t edition_read_ = 0;
  Standings standings_ = [this](int rank) { return standing_of(rank); };

  std::optional<Seconds> deadlocked_since_;
  bool has_warned_of_deadlock_ = false;
  Standing::Mood mood_ = Standing::Mood::patient;
  Seconds overdue_since_{0};
};

}  // namespace roundel

#pragma once

#include <map>
#include <optional>

#include "runtime/watchdog/stacks.h"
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
  /// Throws `stalled` for a deadlock, for a transfer that has stopped, or once
  /// ROUNDEL_STALL_TIMEOUT has passed.
  void look(std::span<const std::shared_ptr<Controller>> controllers);
  /// Takes down this rank's standing, now that it waits for nothing.
  void relax() {
    if (!posted_.empty()) post({});
  }

 private:
  void post(const WaitState& wait_state);
  const WaitState* wait_state_of(int rank);
  void check_for_deadlock();
  void check_transfers(std::span<const Stance> stalled_transfers);
  /// Whether the team's members have all begun its round, and none of them is getting anywhere.
  bool is_stuck(const Stance& stance);
  void check_time_limit(const std::optional<Stance>& awaited, Seconds waited);
  void warn_of_stall(const Stance& stance, Seconds waited);
  /// Nothing until the missing ranks have shown their stacks, for which it makes `request`.
  std::optional<std::string> explain(const Stance& stance, Seconds waited,
                                     std::optional<StackRequest>& request);
  bool is_spokesman(const Stance& stance);

  const Context& context_;
  StatusStore& status_store_;
  Seconds notable_;
  Clock::duration interval_;
  Waiters waiters_;
  Survey survey_;

  Clock::time_point last_look_{};
  /// Leaves out long gaps between looks, so that a job can be suspended.
  Seconds now_{0};
  std::string posted_;
  std::map<int, std::optional<WaitState>> read_;
  std::uint64_t edition_read_ = 0;
  WaitStates wait_states_ = [this](int rank) { return wait_state_of(rank); };

  std::optional<Seconds> deadlocked_since_;
  bool has_warned_of_deadlock_ = false;
  WaitState::Mood mood_ = WaitState::Mood::patient;
  Seconds overdue_since_{0};
  bool owes_warning_ = false;
  std::optional<StackRequest> stacks_for_warning_;
  std::optional<StackRequest> stacks_for_error_;
  std::map<ControllerId, Seconds> stuck_since_;
};

}  // namespace roundel

#pragma once

#include <map>
#include <optional>

#include "runtime/watchdog/stacks.h"
#include "runtime/watchdog/wait_sampler.h"

namespace roundel {

/// Detects stalls and deadlocks, so that no wait hangs in silence. A rank that has been waiting
/// publishes its `WaitState` in the job's `StatusStore`. From the other ranks' states it learns
/// which of them it is waiting for, and whether they can ever arrive.
///
/// It runs on whichever thread holds the engine. While operations complete quickly, it sends
/// nothing.
class Watchdog {
 public:
  Watchdog(const Context& context, std::function<Caller()> describe_caller);

  /// The one part that any thread may use.
  Waiters& waiters() { return waiters_; }
  /// How often `check` should be called. More often does no harm.
  Clock::duration interval() const { return interval_; }
  /// Throws `stalled` for a deadlock, for a transfer that has stopped, or once
  /// ROUNDEL_STALL_TIMEOUT has passed.
  void check(std::span<const std::shared_ptr<Controller>> controllers);
  /// Withdraws this rank's wait state, once it has no open operation.
  void clear_wait_state() {
    if (!posted_.empty()) post({});
  }

 private:
  void post(const WaitState& wait_state);
  const WaitState* wait_state_of(int rank);
  void check_for_deadlock();
  void check_transfers(std::span<const ControllerState> stalled_transfers);
  /// Whether all members have begun the controller's round, and none of them is making progress.
  bool is_stuck(const ControllerState& state);
  void check_time_limit(const std::optional<ControllerState>& awaited, Seconds waited);
  void warn_of_stall(const ControllerState& state, Seconds waited);
  /// Asks the missing ranks for their stacks through `request`, and returns nothing until that has
  /// ended.
  std::optional<std::string> explain(const ControllerState& state, Seconds waited,
                                     std::optional<StackRequest>& request);
  bool should_log_warning(const ControllerState& state);

  const Context& context_;
  StatusStore& status_store_;
  Seconds min_wait_;
  Clock::duration interval_;
  Waiters waiters_;
  WaitSampler sampler_;

  Clock::time_point last_check_{};
  /// The watchdog's own clock. It skips long gaps between checks, so that a suspended job is no
  /// stall.
  Seconds now_{0};
  std::string posted_;
  std::map<int, std::optional<WaitState>> read_;
  std::uint64_t version_read_ = 0;
  WaitStates wait_states_ = [this](int rank) { return wait_state_of(rank); };

  std::optional<Seconds> deadlocked_since_;
  bool has_warned_of_deadlock_ = false;
  WaitState::Warning warning_ = WaitState::Warning::not_due;
  Seconds overdue_since_{0};
  bool is_warning_pending_ = false;
  std::optional<StackRequest> stacks_for_warning_;
  std::optional<StackRequest> stacks_for_error_;
  std::map<ControllerId, Seconds> stuck_since_;
};

}  // namespace roundel

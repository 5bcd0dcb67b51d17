#pragma once

#include <map>
#include <memory>
#include <span>

#include "runtime/negotiation/controller.h"
#include "runtime/watchdog/waiters.h"

namespace roundel {

/// Builds this rank's `WaitState` for the watchdog, by sampling its controllers and waiting
/// threads.
class WaitSampler {
 public:
  struct Sample {
    WaitState wait_state;
    /// The age of the oldest open operation. Its controller comes first in `wait_state`.
    Seconds longest_wait{0};
    /// The controller on which the program has been waiting longest, and for how long.
    std::optional<ControllerState> awaited;
    Seconds time_awaited{0};
    /// The controllers that are in a round over the network, and have not moved a byte for a while.
    std::vector<ControllerState> stalled_transfers;
  };

  /// Operations that have waited less than `min_wait` are ignored.
  WaitSampler(const Context& context, const Waiters& waiters, Seconds min_wait)
      : context_(context), waiters_(waiters), min_wait_(min_wait) {}

  Sample take(std::span<const std::shared_ptr<Controller>> controllers, Seconds now);

 private:
  using OpenOperations = std::vector<std::vector<Operation*>>;

  struct Progress {
    std::uint64_t count = 0;
    std::uint64_t rounds = 0;
    Seconds last_move{0};
    Seconds last_round{0};
  };

  /// Returns whether any controller has made progress.
  bool note_progress(std::span<const std::shared_ptr<Controller>> controllers, Seconds now);
  /// Returns each controller's operations that have waited at least `min_wait`.
  OpenOperations find_old_operations(std::span<const std::shared_ptr<Controller>> controllers,
                                     Seconds now);
  ControllerState state_of(const Controller& controller, std::span<Operation* const> open) const;
  void add_blocked_threads(WaitState& wait_state, std::span<const Waiters::Entry> waiting,
                           std::span<const std::shared_ptr<Controller>> controllers,
                           const OpenOperations& open) const;
  void count_other_threads(WaitState& wait_state, std::span<const Waiters::Entry> waiting) const;
  void find_awaited(Sample& sample, std::span<const Waiters::Entry> waiting,
                    std::span<const std::shared_ptr<Controller>> controllers,
                    const OpenOperations& open, Seconds now);
  void examine_transfer(Sample& sample, const Controller& controller,
                        std::span<Operation* const> open, Seconds now) const;
  OpenOperation describe(const Operation& operation, const Controller& controller) const;

  const Context& context_;
  const Waiters& waiters_;
  Seconds min_wait_;
  std::map<ControllerId, Progress> progress_;
  /// When each thread was first seen waiting for the operation that it waits for now.
  std::map<std::pair<int, const Operation*>, Seconds> waiting_since_;
  /// When a controller last made progress, or had a new operation.
  Seconds last_activity_{0};
};

}  // namespace roundel

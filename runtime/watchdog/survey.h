#pragma once

#include <map>
#include <memory>
#include <span>

#include "runtime/negotiation/controller.h"
#include "runtime/watchdog/waiters.h"

namespace roundel {

/// Works out this rank's standing from its teams, by looking at them now and then.
class Survey {
 public:
  struct Findings {
    WaitState wait_state;
    /// The age of the oldest operation, whose stance comes first.
    Seconds longest_wait{0};
    /// The team in which the program has been waiting longest, and for how long.
    std::optional<Stance> awaited;
    Seconds time_awaited{0};
    /// The teams that are in a round over the network, and have not moved a byte for a while.
    std::vector<Stance> stalled_transfers;
  };

  /// Operations that are younger than `notable` are left out.
  Survey(const Context& context, const Waiters& waiters, Seconds notable)
      : context_(context), waiters_(waiters), notable_(notable) {}

  Findings take(std::span<const std::shared_ptr<Controller>> controllers, Seconds now);

 private:
  using OpenOperations = std::vector<std::vector<Operation*>>;

  struct Progress {
    std::uint64_t count = 0;
    std::uint64_t rounds = 0;
    Seconds last_move{0};
    Seconds last_round{0};
  };

  /// Returns whether any team has moved.
  bool note_progress(std::span<const std::shared_ptr<Controller>> controllers, Seconds now);
  /// Returns each team's operations that are notable.
  OpenOperations age(std::span<const std::shared_ptr<Controller>> controllers, Seconds now);
  Stance stance_of(const Controller& controller, std::span<Operation* const> open) const;
  void add_blocked_threads(WaitState& wait_state, std::span<const Waiters::Entry> waiting,
                           std::span<const std::shared_ptr<Controller>> controllers,
                           const OpenOperations& open) const;
  void count_other_threads(WaitState& wait_state, std::span<const Waiters::Entry> waiting) const;
  void find_awaited(Findings& findings, std::span<const Waiters::Entry> waiting,
                    std::span<const std::shared_ptr<Controller>> controllers,
                    const OpenOperations& open, Seconds now);
  void examine_transfer(Findings& findings, const Controller& controller,
                        std::span<Operation* const> open, Seconds now) const;
  std::string label(const Operation& operation, const Controller& controller) const;

  const Context& context_;
  const Waiters& waiters_;
  Seconds notable_;
  std::map<ControllerId, Progress> progress_;
  /// When each thread was first seen waiting for the operation that it waits for now.
  std::map<std::pair<int, const Operation*>, Seconds> waiting_since_;
  /// When a team last moved, or had an operation that was not yet notable.
  Seconds last_stir_{0};
};

}  // namespace roundel

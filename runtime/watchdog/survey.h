#pragma once

#include <map>
#include <memory>
#include <span>

#include "runtime/team.h"
#include "runtime/watchdog/waiters.h"

namespace roundel {

/// Works out this rank's standing from its teams, by looking at them now and then.
class Survey {
 public:
  struct Findings {
    Standing standing;
    /// The age of the oldest operation, whose stance comes first.
    Seconds longest_wait{0};
  };

  /// Operations that are younger than `notable` are left out.
  Survey(const Context& context, const Waiters& waiters, Seconds notable)
      : context_(context), waiters_(waiters), notable_(notable) {}

  Findings take(std::span<const std::shared_ptr<Team>> teams, Seconds now);

 private:
  using OpenOperations = std::vector<std::vector<Operation*>>;

  /// Returns each team's operations that are notable.
  OpenOperations age(std::span<const std::shared_ptr<Team>> teams, Seconds now);
  void add_vigils(Standing& standing, std::span<const Waiters::Entry> waiting,
                  std::span<const std::shared_ptr<Team>> teams, const OpenOperations& open) const;
  std::string label(const Operation& operation, const Team& team) const;

  const Context& context_;
  const Waiters& waiters_;
  Seconds notable_;
  std::map<TeamId, std::uint64_t> moves_;
  /// When a team last moved, or had an operation that was not yet notable.
  Seconds last_stir_{0};
};

}  // namespace roundel

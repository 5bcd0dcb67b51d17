#pragma once

#include <span>
#include <vector>

#include "runtime/exchange.h"
#include "runtime/guard.h"
#include "runtime/planner.h"

namespace roundel {

/// Runs a small operation within the round that negotiates it. Each member sends its input along
/// with a lone announcement, and if all announce the same, nothing more has to travel.
class Piggyback {
 public:
  Piggyback(const Context& context, Group& group, const Exchange& exchange, Guard& guard)
      : context_(context),
        group_(group),
        exchange_(exchange),
        guard_(guard),
        planner_(context, group) {}

  /// Null unless the operation is small and simple enough. It lasts until the next call.
  const Rider* pack(const Operation& operation);
  /// Completes the operation for which all members' riders have just arrived. It declines a result
  /// from other hosts that is not finite, if the guard must find out why.
  bool run(Match& match);

  /// Whether an operation can do without the engine: no hook, trace or check needs to see it.
  bool suits_shortcut(const Operation& operation) const;
  /// Like `run`, for such an operation. It may leave an error there.
  void run_shortcut(Operation& operation, const Signature& signature);

 private:
  bool can_ride(const Operation& operation) const;
  const Plan& plan_for(const Match& match, Findings* findings);
  /// Where each member's rider holds what is meant for this one.
  Sources find_parts(const Signature& signature);

  const Context& context_;
  Group& group_;
  const Exchange& exchange_;
  Guard& guard_;
  Planner planner_;
  Rider rider_;
  Writer own_row_counts_;
  std::vector<std::string_view> row_counts_ = std::vector<std::string_view>(group_.local().size());
  std::vector<const std::byte*> parts_ = std::vector<const std::byte*>(group_.local().size());
};

}  // namespace roundel

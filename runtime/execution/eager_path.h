#pragma once

#include <span>
#include <vector>

#include "runtime/execution/nan_check.h"
#include "runtime/execution/planner.h"
#include "runtime/negotiation/exchange.h"

namespace roundel {

/// Runs a small operation within the round that negotiates it. Each member sends its input along
/// with a lone announcement, and if all announce the same, nothing more has to travel.
class EagerPath {
 public:
  EagerPath(const Context& context, Communicator& comm, const Exchange& exchange,
            NanCheck& nan_check)
      : context_(context),
        comm_(comm),
        exchange_(exchange),
        nan_check_(nan_check),
        planner_(context, comm) {}

  /// Null unless the operation is small and simple enough. It lasts until the next call.
  const EagerPayload* pack(const Operation& operation);
  /// Completes the operation for which all members' riders have just arrived. It declines a result
  /// from other hosts that is not finite, if the guard must find out why.
  bool run(Match& match);

  /// Whether an operation can do without the engine: no hook, trace or check needs to see it.
  bool suits_shortcut(const Operation& operation) const;
  /// Computes the result from the payloads that have just arrived. It is all of `run` that such an
  /// operation needs. It may leave an error in the operation.
  void write_output(const Match& match, Findings* findings);

 private:
  bool is_eager(const Operation& operation) const;
  const Plan& plan_for(const Match& match, Findings* findings);
  /// Where each member's rider holds what is meant for this one.
  Sources find_parts(const Signature& signature);

  const Context& context_;
  Communicator& comm_;
  const Exchange& exchange_;
  NanCheck& nan_check_;
  Planner planner_;
  EagerPayload payload_;
  Writer own_row_counts_;
  std::vector<std::string_view> row_counts_ = std::vector<std::string_view>(comm_.local().size());
  std::vector<const std::byte*> parts_ = std::vector<const std::byte*>(comm_.local().size());
};

}  // namespace roundel

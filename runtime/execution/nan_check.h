#pragma once

#include <span>

#include "base/clock.h"
#include "collectives/findings.h"
#include "runtime/context.h"
#include "runtime/negotiation/match.h"

namespace roundel {

/// Turns the NaNs and Infs that a process set's reductions meet into verdicts, warnings and errors.
class NanCheck {
 public:
  NanCheck(const Context& context, Communicator& comm)
      : context_(context), comm_(comm), findings_(comm.rank()) {}

  bool checks(const Request& request) const;
  /// Where a batch is to note what it meets, or null if it is not checked.
  Findings* findings_for(std::span<const Match> batch);
  /// Pools the members' findings. That is needless if each has reduced all inputs itself.
  Task<> confer();
  /// Gives their verdicts to the operations concerned, and clears the findings.
  void judge(std::span<const Match> batch);

 private:
  OnNonFinite resolve(OnNonFinite wish) const;
  NonFinite verdict_on(const Match& match, std::size_t operand, const Findings::Case& found) const;
  void act_on(const Match& match, NonFinite verdict);
  void warn(const NonFinite& verdict);

  const Context& context_;
  Communicator& comm_;
  Findings findings_;
  Clock::time_point next_warning_ = Clock::time_point::min();
  std::int64_t unreported_ = 0;
};

}  // namespace roundel

#pragma once

#include <span>

#include "base/clock.h"
#include "collectives/nan_report.h"
#include "runtime/context.h"
#include "runtime/negotiation/match.h"

namespace roundel {

/// Reports the NaNs and Infs in a process set's reductions, as `NonFinite` results, warnings or
/// errors.
class NanCheck {
 public:
  NanCheck(const Context& context, Communicator& comm)
      : context_(context), comm_(comm), nan_report_(comm.rank()) {}

  bool checks(const Request& request) const;
  /// Where a batch's kernels record what they find, or null if the batch is not checked.
  NanReport* nan_report_for(std::span<const Match> batch);
  /// Merges the reports of all members. It is not needed if each member has reduced all inputs
  /// itself.
  Task<> merge_reports();
  /// Records, warns or raises for each operation that the report affects, and then clears the
  /// report.
  void apply_report(std::span<const Match> batch);

 private:
  OnNonFinite resolve(OnNonFinite requested) const;
  NonFinite diagnose(const Match& match, std::size_t operand, const NanReport::Entry& found) const;
  void act_on(const Match& match, NonFinite verdict);
  void warn(const NonFinite& verdict);

  const Context& context_;
  Communicator& comm_;
  NanReport nan_report_;
  Clock::time_point next_warning_ = Clock::time_point::min();
  std::int64_t unreported_ = 0;
};

}  // namespace roundel

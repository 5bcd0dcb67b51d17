// The algorithms' side of the NaN check (ROUNDEL_CHECK_FINITE): looking for NaNs and Infs in values
// that are at hand anyway, and recording where they came from.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "roundel/request.h"

namespace roundel {

struct Plan;
struct SequenceRange;

/// The NaNs and Infs found in a batch of reductions, by operand. A member records what it sees in
/// any member's data, so the full report is the merge of all members' reports.
class NanReport {
 public:
  /// Enough to tell one bad rank from many, and it keeps the report short in a job of any size.
  static constexpr std::size_t kMaxBadInputs = 4;

  /// A member whose contribution was not finite. The earliest causes sort first.
  struct BadInput {
    NonFinite::Cause cause;
    int member;

    auto operator<=>(const BadInput&) const = default;
  };
  struct Entry {
    /// A bad input does not always reach the result: a minimum can discard an Inf.
    bool is_result_bad = false;
    std::set<BadInput> bad_inputs;
  };

  explicit NanReport(int self) : self_(self) {}

  void record(std::uint32_t operand, BadInput bad_input);
  void record_own(std::uint32_t operand, NonFinite::Cause cause) {
    record(operand, {cause, self_});
  }
  void record_result(std::uint32_t operand) { by_operand_[operand].is_result_bad = true; }

  const std::map<std::uint32_t, Entry>& by_operand() const { return by_operand_; }
  void clear() { by_operand_.clear(); }

  std::string encode() const;
  void merge(std::string_view encoded);

 private:
  int self_;
  std::map<std::uint32_t, Entry> by_operand_;
};

/// These check `values`, which have the wire type and belong to `positions` of the plan's tensors.
/// They record what they find in `plan.nan_report`, which must not be null.
void inspect_input(const Plan& plan, const SequenceRange& positions, const std::byte* values,
                   int member);
/// Returns whether all values are finite.
bool inspect_result(const Plan& plan, const SequenceRange& positions, const std::byte* values);

}  // namespace roundel

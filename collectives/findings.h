#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "roundel/request.h"

namespace roundel {

/// The NaNs and Infs that a batch of reductions has met, by operand. Each member notes what it sees
/// of anyone's data, so the whole picture is the merger of all members' findings.
class Findings {
 public:
  /// Enough to tell one bad rank from many. It keeps findings short in a job of any size.
  static constexpr std::size_t kMostSuspects = 4;

  /// A member whose contribution was not finite. The earliest causes sort first.
  struct Suspect {
    NonFinite::Cause cause;
    int member;

    auto operator<=>(const Suspect&) const = default;
  };
  struct Case {
    /// A suspect need not spoil the result: an Inf can lose a minimum.
    bool spoils_result = false;
    std::set<Suspect> suspects;
  };

  explicit Findings(int self) : self_(self) {}

  void note(std::uint32_t operand, Suspect suspect);
  void note_own(std::uint32_t operand, NonFinite::Cause cause) { note(operand, {cause, self_}); }
  void note_result(std::uint32_t operand) { cases_[operand].spoils_result = true; }

  const std::map<std::uint32_t, Case>& cases() const { return cases_; }
  void clear() { cases_.clear(); }

  std::string encode() const;
  void merge(std::string_view encoded);

 private:
  int self_;
  std::map<std::uint32_t, Case> cases_;
};

}  // namespace roundel

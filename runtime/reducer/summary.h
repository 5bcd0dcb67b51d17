// Merges all ranks' statuses, and checks that they agree. Every rank computes the same summary.
#pragma once

#include <functional>
#include <optional>
#include <set>

#include "runtime/ops/operation.h"
#include "runtime/reducer/status.h"

namespace roundel {

struct OptimizerSummary {
  bool has(std::size_t slot, GradientFlag flag) const {
    return slot < flags.size() && (flags[slot] & flag) != 0;
  }
  /// Whether a further round must send gradients that no bucket has taken.
  bool has_leftovers() const;

  /// Each of these five is the union over all ranks.
  bool is_due = false;
  bool is_removed = false;
  bool is_weighted = false;
  std::vector<std::uint8_t> flags{};
  std::set<GradientStore::Sparse> sparse{};
  /// A rank that has cleared a gradient after it went into a result that other ranks still hold.
  std::optional<int> invalidated_by{};
};

struct RoundSummary {
  std::map<int, OptimizerSummary> optimizers;
  /// Whether any rank has yet to reach its step.
  bool has_passes = false;
  /// If the ranks are in different phases: one that is in the earliest.
  std::optional<int> source;
  std::vector<int> joined_ranks;
  std::int64_t most_synchronizations = 0;
  /// How the ranks disagree, if they do.
  std::optional<Error> problem;
};

/// Returns the name of an optimizer or, given a slot, the name of that parameter.
using NameOf = std::function<std::string(int optimizer, std::optional<int> slot)>;

RoundSummary summarize(const BarrierPayloads& statuses, const NameOf& name_of_part);

}  // namespace roundel

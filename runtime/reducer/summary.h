// What follows from all ranks' statuses. Every rank computes the same.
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

  /// These five hold if they do on any rank.
  bool is_due = false;
  bool is_removed = false;
  bool is_weighted = false;
  std::vector<std::uint8_t> flags{};
  std::set<GradientStore::Sparse> sparse{};
  /// A rank that has cleared a gradient which is part of those that others still hold.
  std::optional<int> spoiled_by{};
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

/// Gives the name of an optimizer, or with a slot that of its parameter.
using NameOf = std::function<std::string(int optimizer, std::optional<int> slot)>;

RoundSummary summarize(const Notes& statuses, const NameOf& name_of_part);

}  // namespace roundel

// Chooses the algorithm for a collective, with the same answer on every rank.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "base/settings/settings.h"
#include "collectives/algorithm_table.h"
#include "collectives/tuning.h"

namespace roundel {

/// The first rule that matches decides. Rules from settings come first, then those of the tuning
/// file, and then the built-in ones.
class Selector {
 public:
  Selector() : Selector(Settings{}) {}
  /// Reads the tuning file, if there is one.
  explicit Selector(const Settings& settings);

  /// For tensors in host memory.
  const Algorithm& choose(const CollectiveInfo& collective) const;

  /// The tuning file's rules.
  std::span<const TuningRule> tuned() const { return tuned_; }
  /// All rules, as a tuning file.
  std::string table() const;

 private:
  const Algorithm& choose_by_rules(Tunable tunable, const CollectiveInfo& collective) const;

  std::vector<TuningRule> forced_;
  std::vector<TuningRule> tuned_;
  std::array<std::vector<TuningRule>, kTunableNames.size()> rules_by_tunable_;
};

/// A communicator's GPU allreduce is chosen once, since NCCL communicators are created for it. Pass
/// 1 as `hosts` if the hosts have unequal numbers of ranks.
const Algorithm& choose_gpu_allreduce(const Settings& settings, int ranks, int hosts);

}  // namespace roundel

#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "base/settings/settings.h"
#include "collectives/algorithm_table.h"
#include "collectives/tuning.h"

namespace roundel {

/// Chooses the algorithm for a collective, with the same answer on every rank. The first rule that
/// fits decides: a setting's, then the tuning file's, then a built-in one.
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

/// A communicator's allreduce on GPUs is chosen once, since NCCL is started for it. `hosts` is 1 if
/// they have unequal numbers of ranks.
const Algorithm& choose_gpu_allreduce(const Settings& settings, int ranks, int hosts);

}  // namespace roundel

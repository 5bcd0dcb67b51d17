// Runs typical training steps on a large simulated job, and measures their cost for each rank.
#pragma once

#include <functional>
#include <string_view>

#include "support/metered_network.h"

namespace roundel::test {

/// The number of gradients in a step. Each is one float.
inline constexpr int kCensusTensors = 100;

struct CensusOptions {
  int hosts;
  int ranks_per_host;
  std::int64_t large_bytes = 1 << 20;
};

/// Each count is the maximum over all ranks.
struct StepCost {
  std::string_view step;
  std::int64_t rounds = 0;
  MeteredNetwork::Reading traffic{};
  /// The process's private memory afterwards, divided by the ranks.
  std::int64_t resident_bytes = 0;
};

/// The steps are "first", "same order", "staggered", "shuffled", "small", "checked" and "large".
/// Every result is verified. `report` is called on rank 0's thread, after each step.
void take_census(const CensusOptions& options, const std::function<void(const StepCost&)>& report);

}  // namespace roundel::test

// Every algorithm that can run a plan. The settings, the selector, tuning files and `roundel tune`
// all read this table. To add an algorithm, write its function and give it a row in
// algorithm_table.cc.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/task.h"
#include "collectives/plan.h"

namespace roundel {

class Communicator;
struct GpuCommunicators;
struct GpuJob;

/// A collective that has several algorithms. Each is also a setting that forces one of them, such
/// as ROUNDEL_CROSS_ALLREDUCE.
enum class Tunable : std::uint8_t {
  allreduce,
  cross_allreduce,
  cross_broadcast,
  gpu_allreduce,
  none,
};

inline constexpr std::int64_t kNoLimit = std::numeric_limits<std::int64_t>::max();

/// Numbers of ranks or of hosts. Both ends count.
struct CountRange {
  std::int64_t low = 1;
  std::int64_t high = kNoLimit;

  bool holds(std::int64_t count) const { return low <= count && count <= high; }
  bool operator==(const CountRange&) const = default;
};

/// All that the choice of an algorithm may depend on. It is the same on every rank.
struct CollectiveInfo {
  Pattern pattern = Pattern::allreduce;
  /// Of the longest sequence that a rank sends.
  std::int64_t bytes = 0;
  int ranks = 1;
  /// 1 also for a reduction that cannot be done in two levels, and so ignores the hosts.
  int hosts = 1;
  ReduceOp op = ReduceOp::sum;
  Compression compression = Compression::none;
  /// An allgather to which only one rank contributes.
  bool is_broadcast = false;
};

/// Runs a plan whose tensors are in host memory.
using CpuFunction = Task<> (*)(Communicator&, const Plan&);

/// Enqueues a plan whose tensors are on a GPU.
struct GpuFunction {
  /// What carries a hierarchical algorithm's stage between hosts, which decides the communicators
  /// that are started for it.
  enum class CrossStage : std::uint8_t { none, nccl, host };

  Task<> (*enqueue)(const GpuJob&, const GpuCommunicators&);
  CrossStage cross_stage = CrossStage::none;
};

struct Algorithm {
  bool can_run(const CollectiveInfo& collective) const {
    return collective.pattern == pattern && collective.bytes <= most_bytes && supports(collective);
  }

  /// As settings, tuning files and the log spell it: in lower case.
  std::string_view name;
  Pattern pattern;
  /// The collective for which it competes with other algorithms.
  Tunable tunable = Tunable::none;
  /// Where it is false, the selector passes over the algorithm, even if a setting forces it.
  bool (*supports)(const CollectiveInfo&);
  /// The same goes for a longer message.
  std::int64_t most_bytes = kNoLimit;
  /// The numbers of hosts on which `roundel tune` times it.
  CountRange tuned_on_hosts{};
  /// Whether a round of negotiation does the same work, so that a small input can travel with its
  /// announcement (see `EagerPath`).
  bool is_eager = false;
  /// Its type is the device.
  std::variant<CpuFunction, GpuFunction> run;
};

/// The first row that can run a collective gets it, or else its `tunable` passes the choice to the
/// selector's rules. Within a tunable, algorithms for small messages come first.
std::span<const Algorithm> algorithm_table();

std::vector<std::string> algorithm_names(Tunable tunable);
/// Null if there is none of that name.
const Algorithm* find_algorithm(Tunable tunable, std::string_view name);

}  // namespace roundel

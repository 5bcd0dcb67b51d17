#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "control/topology/cpus.h"

struct hwloc_topology;
struct hwloc_obj;  // NOLINT(readability-identifier-naming)

namespace roundel {

/// Cores, each as its hardware threads. Neighbours in the list are neighbours on the chip.
using Cores = std::vector<CpuSet>;

/// This machine as hwloc sees it, or the one that HWLOC_SYNTHETIC or HWLOC_XMLFILE describes.
class Hardware {
 public:
  /// Finding the PCI devices takes far longer than the rest.
  enum class Devices : bool { without, with };

  /// Nothing, if hwloc cannot make out the machine.
  static std::optional<Hardware> load(Devices devices);

  hwloc_topology* get() const { return topology_.get(); }

  /// The parts of cores that are in `cpus`, for each NUMA node that has any.
  std::vector<Cores> cores_by_node(const CpuSet& cpus) const;
  /// The smallest part of the machine that holds all of `cpus`.
  hwloc_obj* covering(const CpuSet& cpus) const;

  /// Confines every thread of this process. Sets errno if it cannot.
  bool bind_process(const CpuSet& cpus) const;
  /// Asks that untouched pages come from the NUMA nodes of `cpus`, unless the user has given the
  /// process a memory policy.
  void prefer_nodes_of(const CpuSet& cpus, std::span<std::byte> pages) const;

 private:
  Hardware() = default;

  std::shared_ptr<hwloc_topology> topology_;
};

/// The version that Roundel was built with.
std::string hwloc_version();

}  // namespace roundel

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

/// A list of cores, each given as its hardware threads, in their physical order on the chip.
using Cores = std::vector<CpuSet>;

/// This machine as hwloc sees it, or the one that HWLOC_SYNTHETIC or HWLOC_XMLFILE describes.
class Hardware {
 public:
  /// Whether to discover PCI devices, which takes far longer than the rest.
  enum class Devices : bool { without, with };

  /// Returns nothing if hwloc cannot load the topology.
  static std::optional<Hardware> load(Devices devices);

  hwloc_topology* get() const { return topology_.get(); }

  /// The cores of each NUMA node, restricted to `cpus`. Nodes without any are omitted.
  std::vector<Cores> cores_by_node(const CpuSet& cpus) const;
  /// The smallest hwloc object that contains all of `cpus`.
  hwloc_obj* covering(const CpuSet& cpus) const;

  /// Binds every thread of this process. On failure it returns false and sets errno.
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

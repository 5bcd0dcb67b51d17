// Finds this machine's NICs and their distances in the PCI tree, through hwloc.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace roundel {

struct Nic {
  std::string name;
  bool is_rdma = false;
  /// For an RDMA device, such as "port 1 active".
  std::vector<std::string> ports;
};

/// This machine's network devices, nearest to the given PCI device first.
std::vector<Nic> nics_by_distance(const std::string& pci_bus_id);

/// Each network and RDMA device, with its distance from the cores that this thread may run on. The
/// nearest come first. It searches the PCI tree, which is slow, and leaves out virtual devices.
std::vector<std::pair<std::string, int>> nic_distances();

}  // namespace roundel

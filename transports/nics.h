#pragma once

#include <string>
#include <vector>

namespace roundel {

struct Nic {
  std::string name;
  bool is_rdma = false;
  /// For an RDMA device, such as "port 1 active".
  std::vector<std::string> ports;
};

/// This machine's network devices, from hwloc. Those nearest to the PCI device come first.
std::vector<Nic> nics_by_distance(const std::string& pci_bus_id);

}  // namespace roundel

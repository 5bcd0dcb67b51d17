#include "control/topology/nics.h"

#include <fmt/core.h>
#include <hwloc.h>

#include <map>

#include "control/topology/hardware.h"

namespace roundel {
namespace {

int steps_to_common_ancestor(hwloc_obj_t from, hwloc_obj_t other) {
  int steps = 0;
  for (; from != nullptr; from = from->parent, ++steps) {
    for (hwloc_obj_t above = other; above != nullptr; above = above->parent) {
      if (above == from) return steps;
    }
  }
  return steps;
}

std::vector<std::string> ports_of(hwloc_obj_t device) {
  constexpr std::string_view kActive = "4";  // IBV_PORT_ACTIVE
  std::vector<std::string> ports;
  for (int port = 1;; ++port) {
    const char* state =
        hwloc_obj_get_info_by_name(device, fmt::format("Port{}State", port).c_str());
    if (state == nullptr) return ports;
    ports.push_back(fmt::format("port {} {}", port, state == kActive ? "active" : "down"));
  }
}

std::multimap<int, Nic> nics_around(const Hardware& hardware, hwloc_obj_t origin) {
  std::multimap<int, Nic> ranked;
  for (hwloc_obj_t device = hwloc_get_next_osdev(hardware.get(), nullptr); device != nullptr;
       device = hwloc_get_next_osdev(hardware.get(), device)) {
    const bool is_rdma = device->attr->osdev.type == HWLOC_OBJ_OSDEV_OPENFABRICS;
    if (!is_rdma && device->attr->osdev.type != HWLOC_OBJ_OSDEV_NETWORK) continue;
    ranked.emplace(steps_to_common_ancestor(origin, device),
                   Nic{device->name, is_rdma, ports_of(device)});
  }
  return ranked;
}

}  // namespace

std::vector<Nic> nics_by_distance(const std::string& pci_bus_id) {
  const std::optional<Hardware> hardware = Hardware::load(Hardware::Devices::with);
  if (!hardware) return {};
  hwloc_obj_t origin = hwloc_get_pcidev_by_busidstring(hardware->get(), pci_bus_id.c_str());
  std::vector<Nic> nics;
  for (auto& [distance, nic] : nics_around(*hardware, origin)) nics.push_back(std::move(nic));
  return nics;
}

std::vector<std::pair<std::string, int>> nic_distances() {
  const std::optional<Hardware> hardware = Hardware::load(Hardware::Devices::with);
  if (!hardware) return {};
  std::vector<std::pair<std::string, int>> distances;
  for (const auto& [distance, nic] : nics_around(*hardware, hardware->covering(allowed_cpus()))) {
    distances.emplace_back(nic.name, distance);
  }
  return distances;
}

}  // namespace roundel

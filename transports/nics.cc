#include "transports/nics.h"

#include <fmt/core.h>
#include <hwloc.h>

#include <map>
#include <memory>
#include <mutex>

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

}  // namespace

std::vector<Nic> nics_by_distance(const std::string& pci_bus_id) {
  // Ranks may be threads, and the libudev under hwloc is not thread-safe.
  static std::mutex discovery;
  const std::scoped_lock lock(discovery);
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) != 0) return {};
  const std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)> owner(topology,
                                                                          hwloc_topology_destroy);
  hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  // These would start every GPU's driver, or call an X server, only to list devices.
  for (const char* component : {"opencl", "cuda", "nvml", "gl"}) {
    hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, component);
  }
  if (hwloc_topology_load(topology) != 0) return {};

  hwloc_obj_t origin = hwloc_get_pcidev_by_busidstring(topology, pci_bus_id.c_str());
  std::multimap<int, Nic> ranked;
  for (hwloc_obj_t device = hwloc_get_next_osdev(topology, nullptr); device != nullptr;
       device = hwloc_get_next_osdev(topology, device)) {
    const bool is_rdma = device->attr->osdev.type == HWLOC_OBJ_OSDEV_OPENFABRICS;
    if (!is_rdma && device->attr->osdev.type != HWLOC_OBJ_OSDEV_NETWORK) continue;
    ranked.emplace(steps_to_common_ancestor(origin, device),
                   Nic{device->name, is_rdma, ports_of(device)});
  }
  std::vector<Nic> nics;
  nics.reserve(ranked.size());
  for (auto& [distance, nic] : ranked) nics.push_back(std::move(nic));
  return nics;
}

}  // namespace roundel

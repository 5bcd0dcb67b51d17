#include "control/topology/hardware.h"

#include <hwloc.h>

#include <mutex>

namespace roundel {
namespace {

using Bitmap = std::unique_ptr<hwloc_bitmap_s, void (*)(hwloc_bitmap_t)>;

Bitmap bitmap_of(const CpuSet& cpus) {
  Bitmap bitmap(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  for (unsigned cpu = 0; cpu < cpus.size(); ++cpu) {
    if (cpus[cpu]) hwloc_bitmap_set(bitmap.get(), cpu);
  }
  return bitmap;
}

}  // namespace

std::optional<Hardware> Hardware::load(Devices devices) {
  // Ranks may be threads, and the libudev under hwloc is not thread-safe.
  static std::mutex discovery;
  const std::scoped_lock lock(discovery);
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) != 0) return std::nullopt;
  Hardware hardware;
  hardware.topology_.reset(topology, hwloc_topology_destroy);
  if (devices == Devices::with) {
    hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  }
  // These would start every GPU's driver, call an X server, or move this thread to every core.
  for (const char* component : {"opencl", "cuda", "nvml", "gl", "x86"}) {
    hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, component);
  }
  if (hwloc_topology_load(topology) != 0) return std::nullopt;
  return hardware;
}

std::vector<Cores> Hardware::cores_by_node(const CpuSet& cpus) const {
  std::vector<Cores> nodes;
  hwloc_obj_t previous = nullptr;
  for (hwloc_obj_t thread = hwloc_get_next_obj_by_type(get(), HWLOC_OBJ_PU, nullptr);
       thread != nullptr; thread = thread->next_cousin) {
    if (thread->os_index >= cpus.size() || !cpus[thread->os_index]) continue;
    if (previous == nullptr || hwloc_bitmap_isequal(previous->nodeset, thread->nodeset) == 0) {
      nodes.emplace_back();
    }
    const bool is_sibling = !nodes.back().empty() && thread->parent == previous->parent &&
                            thread->parent->type == HWLOC_OBJ_CORE;
    if (!is_sibling) nodes.back().emplace_back();
    nodes.back().back().set(thread->os_index);
    previous = thread;
  }
  return nodes;
}

hwloc_obj* Hardware::covering(const CpuSet& cpus) const {
  hwloc_obj_t part = hwloc_get_obj_covering_cpuset(get(), bitmap_of(cpus).get());
  return part != nullptr ? part : hwloc_get_root_obj(get());
}

bool Hardware::bind_process(const CpuSet& cpus) const {
  return hwloc_set_cpubind(get(), bitmap_of(cpus).get(), HWLOC_CPUBIND_PROCESS) == 0;
}

void Hardware::prefer_nodes_of(const CpuSet& cpus, std::span<std::byte> pages) const {
  hwloc_membind_policy_t policy = HWLOC_MEMBIND_DEFAULT;
  hwloc_get_membind(get(), bitmap_of({}).get(), &policy, HWLOC_MEMBIND_THREAD);
  if (policy != HWLOC_MEMBIND_FIRSTTOUCH) return;
  // Not strict, so a node that is full spills over to the others.
  hwloc_set_area_membind(get(), pages.data(), pages.size(), bitmap_of(cpus).get(),
                         HWLOC_MEMBIND_BIND, 0);
}

std::string hwloc_version() { return HWLOC_VERSION; }

}  // namespace roundel

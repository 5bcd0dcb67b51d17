#include "transports/verbs/devices.h"

#include <algorithm>
#include <map>

#include "base/errors.h"

namespace roundel::verbs {
namespace {

/// A null-terminated array.
using DeviceList = Owned<ibv_device*, ibv_free_device_list>;

DeviceList list_devices() {
  DeviceList list(ibv_get_device_list(nullptr));
  if (!list || *list == nullptr) {
    fail(ErrorCode::unsupported,
         "there is no RDMA device; if the machine has one, install its driver (ibverbs-providers) "
         "and, in a container, pass /dev/infiniband in");
  }
  return list;
}

Context open_context(ibv_device* device) {
  Context context(ibv_open_device(device));
  if (!context) {
    fail(ErrorCode::system, "{} cannot be opened ({}); check the permissions in /dev/infiniband",
         device->name, std::generic_category().message(errno));
  }
  return context;
}

double gigabits_of(const ibv_port_attr& attributes) {
  // The InfiniBand specification's codes for the number of lanes, and for the rate of each.
  std::map<int, int> lanes{{1, 1}, {2, 4}, {4, 8}, {8, 12}, {16, 2}};
  std::map<int, double> rates{{1, 2.5}, {2, 5},   {4, 10},  {8, 10},
                              {16, 14}, {32, 25}, {64, 50}, {128, 100}};
  return lanes[attributes.active_width] * rates[attributes.active_speed];
}

std::vector<Gid> read_gids(ibv_context* context, int port, int count) {
  std::vector<Gid> gids;
  for (int index = 0; index < count; ++index) {
    ibv_gid_entry entry{};
    Gid gid{.index = index, .error = ibv_query_gid_ex(context, port, index, &entry, 0)};
    std::ranges::copy(entry.gid.raw, gid.bytes.begin());
    gid.is_roce_v2 = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
    const bool is_empty = gid.error == ENODATA || (gid.error == 0 && gid.bytes == GidBytes{});
    if (!is_empty) gids.push_back(gid);
  }
  return gids;
}

void query_device(ibv_device* device, std::vector<Port>& ports) {
  if (device->transport_type != IBV_TRANSPORT_IB) {
    fail(ErrorCode::unsupported, "it is neither InfiniBand nor RoCE; use MPI or TCP with it");
  }
  const Context context = open_context(device);
  ibv_device_attr attributes{};
  if (const int error = ibv_query_device(context.get(), &attributes)) {
    fail(ErrorCode::system, "its query failed ({})", std::generic_category().message(error));
  }
  for (int number = 1; number <= attributes.phys_port_cnt; ++number) {
    ports.push_back(query_port(context.get(), number));
  }
}

}  // namespace

Port query_port(ibv_context* context, int number) {
  Port port;
  port.device = context->device->name;
  port.number = number;
  ibv_port_attr attributes{};  // NOLINT(bugprone-invalid-enum-default-initialization)
  if (const int error = ibv_query_port(context, number, &attributes)) {
    port.defect = fmt::format("its query failed ({})", std::generic_category().message(error));
    return port;
  }
  port.is_active = attributes.state == IBV_PORT_ACTIVE;
  port.is_infiniband = attributes.link_layer != IBV_LINK_LAYER_ETHERNET;
  port.needs_gid = !port.is_infiniband || (attributes.flags & IBV_QPF_GRH_REQUIRED) != 0;
  port.lid = attributes.lid;
  port.mtu = 128 << attributes.active_mtu;
  port.gigabits = gigabits_of(attributes);
  if (port.is_active && port.needs_gid) {
    port.gids = read_gids(context, number, attributes.gid_tbl_len);
  }
  return port;
}

std::vector<Port> list_ports() {
  const DeviceList list = list_devices();
  std::vector<Port> ports;
  for (ibv_device** device = list.get(); *device != nullptr; ++device) {
    try {
      query_device(*device, ports);
    } catch (const Error& error) {
      Port& port = ports.emplace_back();
      port.device = (*device)->name;
      port.defect = error.what();
    }
  }
  // Ranks are assigned to ports round-robin, so the order must be the same on every host.
  std::ranges::stable_sort(ports, {}, &Port::device);
  return ports;
}

Context open_device(const std::string& name) {
  const DeviceList list = list_devices();
  for (ibv_device** device = list.get(); *device != nullptr; ++device) {
    if ((*device)->name == name) return open_context(*device);
  }
  fail(ErrorCode::system, "the RDMA device {} has disappeared", name);
}

}  // namespace roundel::verbs

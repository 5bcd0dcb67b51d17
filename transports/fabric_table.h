// The fabrics that can carry bytes between hosts. To add one, implement `Fabric` in a folder of its
// own and give it a row in fabric_table.cc.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/settings/settings.h"
#include "control/bootstrap/bootstrap.h"
#include "control/connect/data_connections.h"
#include "control/topology/topology.h"
#include "transports/fabric.h"

namespace roundel {

/// What a fabric may use to start. Only `topology`, `settings`, `connections` and `tcp` outlive
/// start-up.
struct FabricContext {
  Bootstrap& bootstrap;
  const Topology& topology;
  const Settings& settings;
  DataConnections& connections;
  const Deadline& deadline;
  /// For each rank, lines for the start-up report on the devices that it chose or rejected.
  std::vector<std::vector<std::string>>& device_notes;
  /// TCP opens first, so that the others can exchange addresses over it.
  Fabric* tcp = nullptr;
};

struct OpenFabric {
  std::unique_ptr<Fabric> fabric;
  /// By rank. TCP serves the peers that it does not reach. Empty if it reaches all.
  std::vector<bool> reaches{};
  /// Called if no data got through when its speed was measured, just before it is closed.
  std::function<void()> on_failed_measurement{};
};

struct FabricCapabilities {
  /// Its measured time counts this many times when fabrics are compared. That stands for the CPU
  /// time which it takes from the program, and keeps noise from deciding between two that both
  /// fill the link.
  double cpu_cost_factor = 1;
  /// If it carries the data, it carries negotiation too.
  bool has_low_latency = false;
  /// It also carries negotiation for a data fabric without low latency.
  bool negotiates_for_others = false;
};

/// All ranks call `probe` and `open` together, and must get the same outcome. `try_on_all` sees to
/// that.
struct FabricType {
  /// As ROUNDEL_TRANSPORT spells it.
  std::string_view name;
  /// As a sentence spells it.
  std::string_view title;
  /// Whether ROUNDEL_TRANSPORT=auto should try it. It loads no library.
  bool (*probe)(const FabricContext&);
  /// Throws why the fabric cannot start.
  OpenFabric (*open)(const FabricContext&);
  FabricCapabilities capabilities;
};

/// In the order in which they are opened, so TCP is the first.
std::span<const FabricType> fabric_table();

}  // namespace roundel

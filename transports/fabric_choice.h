// The choice of the fabric that carries data between hosts.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "control/bootstrap/bootstrap.h"
#include "control/topology/topology.h"
#include "transports/fabric.h"

namespace roundel {

struct FabricCandidate {
  std::string_view name;
  Fabric* fabric;
  /// See `FabricCapabilities`.
  double cpu_cost_factor;
  /// On the slowest link, in each direction. 0 if it does not work.
  double bytes_per_second = 0;
  std::optional<Error> problem{};
};

/// Has the first rank of each host trade a few MiB with its neighbours over each candidate. All
/// ranks call it, and get the same speeds.
void measure_fabrics(Bootstrap& bootstrap, const Topology& topology,
                     std::span<FabricCandidate> candidates, const Deadline& deadline);

/// Throws the first one's problem if none works.
const FabricCandidate& fastest_of(std::span<const FabricCandidate> candidates);

/// Such as "tcp 9.4 Gbit/s, mpi 4.1 Gbit/s".
std::string describe_speeds(std::span<const FabricCandidate> candidates);

}  // namespace roundel

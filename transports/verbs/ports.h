// Chooses an RDMA port and its GID. It makes no libibverbs call, so it is tested without a device.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "transports/verbs/module.h"

namespace roundel::verbs {

using GidBytes = std::array<std::uint8_t, 16>;

struct Gid {
  int index = 0;
  GidBytes bytes{};
  bool is_roce_v2 = false;
  /// The errno of a query that failed.
  int error = 0;
};

struct Port {
  std::string device;
  int number = 1;
  /// Why the port could not be queried, or cannot be used at all.
  std::string defect;
  bool is_active = false;
  bool is_infiniband = false;
  /// Whether packets are addressed by GID, as they always are on RoCE.
  bool needs_gid = true;
  std::uint16_t lid = 0;
  int mtu = 0;
  double gigabits = 0;
  /// The entries of the GID table that are not empty.
  std::vector<Gid> gids;

  /// Such as "mlx5_0:1".
  std::string name() const;
  /// Such as "RoCE, active, 100 Gbit/s, MTU 4096".
  std::string summary() const;
};

struct PortChoice {
  Port port;
  std::optional<Gid> gid;
};

/// Prefers InfiniBand to RoCE, so that ranks on different CPU sockets choose the same network. Then
/// it prefers the fastest port, and then the nearest. Throws if no port is usable. `notes` gets a
/// line for each port.
PortChoice choose_port(std::span<const Port> ports, const VerbsOptions& options,
                       std::vector<std::string>& notes);

}  // namespace roundel::verbs

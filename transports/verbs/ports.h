// The choice of a port and its GID, from plain data.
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
  /// Why the port could not be examined, or cannot serve at all.
  std::string defect;
  bool is_active = false;
  bool is_infiniband = false;
  /// Whether packets are addressed by GID, as they always are on RoCE.
  bool needs_gid = true;
  std::uint16_t lid = 0;
  int mtu = 0;
  double gigabits = 0;
  /// The table's slots that are not empty.
  std::vector<Gid> gids;

  /// Such as "mlx5_0:1".
  std::string name() const;
  /// Such as "RoCE, active, 100 Gbit/s, MTU 4096".
  std::string summary() const;
};

struct Choice {
  Port port;
  std::optional<Gid> gid;
};

/// Prefers InfiniBand to RoCE, so that ranks in different sockets choose the same network, then the
/// fastest port, then the nearest. Throws if none will do. Each port gets a line in `verdicts`.
Choice choose_port(std::span<const Port> ports, const VerbsOptions& options,
                   std::vector<std::string>& verdicts);

}  // namespace roundel::verbs

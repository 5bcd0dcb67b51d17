// What rank 0 logs at start-up.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "control/topology/topology.h"

namespace roundel {

struct StartFacts {
  /// Such as "hwloc 2.9.0".
  std::vector<std::string> versions{};
  bool met_through_mpi = false;
  std::vector<Peer> peers{};
  /// For each rank, lines such as "eth0 10.0.0.1: chosen, ...". Empty if no network is in use.
  std::vector<std::vector<std::string>> verdicts{};
  /// Transports. The last two are empty on one host.
  std::string within_hosts{};
  std::string between_hosts{};
  std::string negotiation_between_hosts{};
  /// Empty unless the transport was chosen by them.
  std::string measured_speeds{};
  /// As in `Settings`.
  std::map<std::string, std::string> changed_settings{};
  std::map<std::string, std::string> shared_settings{};
};

/// A screenful stays one in a job of any size: it groups hosts that are alike, and leaves out rows.
enum class Detail : bool { screenful, everything };

std::vector<std::string> start_report(const StartFacts& facts, Detail detail);

/// One line for each way in which ROUNDEL_BIND fell short.
std::vector<std::string> binding_warnings(const std::vector<Peer>& peers);

}  // namespace roundel

// The words for each way in which a rank can go missing.
#pragma once

#include <string_view>

#include "base/errors.h"
#include "transports/topology.h"

namespace roundel {

/// What an operation gets when it needs a rank that has left. `reason` is empty if it left cleanly.
inline Error departure_error(const Topology& topology, int rank, std::string_view reason) {
  if (!reason.empty()) return {ErrorCode::peer_lost, std::string(reason)};
  return make_error(ErrorCode::peer_lost, "{} has exited or shut Roundel down",
                    topology.describe(rank));
}

inline std::string death_reason(const Topology& topology, int rank) {
  return topology.describe(rank) + " died: it crashed, was killed, or ended without shutting down";
}

inline std::string silence_reason(const Topology& topology, int rank, Seconds timeout) {
  return fmt::format(
      "{} has sent rank {} no heartbeat for {} s (ROUNDEL_PEER_TIMEOUT): it is frozen, its host is "
      "down, or the network between them is cut",
      topology.describe(rank), topology.rank, timeout.count());
}

inline std::string unreachable_reason(const Topology& topology, int rank,
                                      std::string_view problem) {
  return fmt::format(
      "{} cannot be reached from {} ({}); if a firewall is in the way, open a range of ports and "
      "give it in ROUNDEL_PORTS",
      topology.describe(rank), topology.self().hostname, problem);
}

}  // namespace roundel

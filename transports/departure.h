// The words for each way in which a rank can go missing. They all begin with that rank.
#pragma once

#include <charconv>
#include <string_view>

#include "base/errors.h"
#include "transports/farewell.h"
#include "transports/topology.h"

namespace roundel {

/// What an operation gets when it needs a rank that has left.
inline Error departure_error(const Topology& topology, const Farewell& farewell) {
  if (!farewell.reason.empty()) {
    return {farewell.is_stall ? ErrorCode::stalled : ErrorCode::peer_lost, farewell.reason};
  }
  return make_error(ErrorCode::peer_lost, "{} has exited or shut Roundel down{}{}",
                    topology.describe(farewell.rank), farewell.circumstance.empty() ? "" : " ",
                    farewell.circumstance);
}

/// The rank that a `peer_lost` error blames, or -1.
inline int culprit_of(const Error& loss) {
  constexpr std::string_view kOpening = "rank ";
  const std::string_view text = loss.what();
  int rank = -1;
  if (text.starts_with(kOpening)) std::from_chars(text.begin() + kOpening.size(), text.end(), rank);
  return rank;
}

inline std::string death_reason(
    const Topology& topology, int rank,
    std::string_view how = "crashed, was killed, or ended without shutting down") {
  return fmt::format("{} died: it {}", topology.describe(rank), how);
}

inline std::string freeze_reason(const Topology& topology, int rank, Seconds timeout) {
  return fmt::format(
      "{} has given no heartbeat for {} s (ROUNDEL_PEER_TIMEOUT): it is frozen by a signal, a "
      "debugger or a lack of memory",
      topology.describe(rank), timeout.count());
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

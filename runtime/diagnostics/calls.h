// How `roundel status` and rank 0's timeline reach a rank.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "base/net/message_socket.h"
#include "control/topology/topology.h"

namespace roundel {

/// A caller's first message starts with one of these.
inline constexpr std::string_view kStatusCall = "status";
inline constexpr std::string_view kDumpCall = "dump";
inline constexpr std::string_view kTimelineCall = "timeline";
inline constexpr std::string_view kTimelineWithCyclesCall = "timeline with cycles";

/// Rank 0's reply to each batch of events.
struct Receipt {
  /// By rank 0's clock.
  Clock::time_point now;
  Clock::time_point origin;
  /// Unless it is negative, the timeline ends after that many operations of the set of all ranks.
  std::int64_t ends_after;
};

/// The name of a rank's local socket. `roundel status` looks for such names in /proc/net/unix.
std::string debug_server_name(const Topology& topology, int rank);

/// Nothing if the peer hangs up, or once `has_expired`.
Task<std::optional<std::string>> hear(MessageSocket& line, std::function<bool()> has_expired);

}  // namespace roundel

// The messages with which `roundel status` and rank 0's timeline collector talk to a rank's
// `DebugServer`.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "base/net/message_socket.h"
#include "control/topology/topology.h"

namespace roundel {

/// A client's first message starts with one of these.
inline constexpr std::string_view kStatusRequest = "status";
inline constexpr std::string_view kDumpRequest = "dump";
inline constexpr std::string_view kTimelineRequest = "timeline";
inline constexpr std::string_view kTimelineWithCyclesRequest = "timeline with cycles";

/// Rank 0's reply to each batch of events.
struct TimelineAck {
  /// By rank 0's clock.
  Clock::time_point now;
  Clock::time_point origin;
  /// If it is not negative, the timeline ends after that many operations of the global process set.
  std::int64_t ends_after;
};

/// The name of a rank's local socket. `roundel status` looks for such names in /proc/net/unix.
std::string debug_server_name(const Topology& topology, int rank);

/// Returns nothing if the peer disconnects, or once `has_expired` returns true.
Task<std::optional<std::string>> receive_message(MessageSocket& connection,
                                                 std::function<bool()> has_expired);

}  // namespace roundel

// How the launcher's commands and other ranks talk to a rank's `DebugServer`.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "base/net/message_socket.h"
#include "runtime/diagnostics/context.h"

namespace roundel {

/// A command's first message is one of these. The first reply is always the list of ranks.
inline constexpr std::string_view kStatusRequest = "status";
inline constexpr std::string_view kDumpRequest = "dump";
inline constexpr std::string_view kCountersRequest = "counters";
inline constexpr std::string_view kRecordRequest = "record";

/// Another rank's first message starts with one of these.
inline constexpr std::string_view kRangeCountersRequest = "range counters";
inline constexpr std::string_view kTimelineRequest = "timeline";
inline constexpr std::string_view kTimelineWithCyclesRequest = "timeline with cycles";

/// The timeline collector's reply to each batch of events.
struct TimelineAck {
  /// By the collector's clock.
  Clock::time_point now;
  Clock::time_point origin;
  /// If it is not negative, the timeline ends after that many operations of the global process set.
  std::int64_t ends_after;
};

/// The name of a rank's local socket. The commands look for such names in /proc/net/unix.
std::string debug_server_name(const Topology& topology, int rank);

/// Tries once. Returns an empty socket if that fails, or once `has_expired` returns true.
Task<Socket> connect_to_debug_server(Reactor& reactor, const DiagnosticsContext& context, int rank,
                                     std::function<bool()> has_expired);

/// Returns nothing if the peer disconnects, or once `has_expired` returns true.
Task<std::optional<std::string>> receive_message(MessageSocket& connection,
                                                 std::function<bool()> has_expired);

}  // namespace roundel

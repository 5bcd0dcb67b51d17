#include "runtime/diagnostics/debug_protocol.h"

#include <fmt/core.h>
#include <unistd.h>

#include "base/net/local_socket.h"
#include "control/connect/side_connections.h"

namespace roundel {

std::string debug_server_name(const Topology& topology, int rank) {
  return fmt::format("status.{}.{}.{}", geteuid(), topology.name, rank);
}

Task<Socket> connect_to_debug_server(Reactor& reactor, const DiagnosticsContext& context, int rank,
                                     std::function<bool()> has_expired) {
  if (context.side_connections == nullptr || rank == context.topology.rank) {
    co_return connect_locally(debug_server_name(context.topology, rank));
  }
  // The network's own thread dials, and cannot wake this one.
  constexpr Seconds kPollInterval{0.01};
  std::future<Socket> dialed = context.side_connections->dial(rank);
  while (dialed.wait_for(Seconds(0)) != std::future_status::ready) {
    if (has_expired()) co_return Socket();
    co_await reactor.pause(kPollInterval);
  }
  co_return dialed.get();
}

Task<std::optional<std::string>> receive_message(MessageSocket& connection,
                                                 std::function<bool()> has_expired) {
  co_await until([&] { return connection.has_message_or_ended() || has_expired(); });
  co_return connection.take_message();
}

}  // namespace roundel

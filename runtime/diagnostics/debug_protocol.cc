#include "runtime/diagnostics/debug_protocol.h"

#include <fmt/core.h>
#include <unistd.h>

namespace roundel {

std::string debug_server_name(const Topology& topology, int rank) {
  return fmt::format("status.{}.{}.{}", geteuid(), topology.name, rank);
}

Task<std::optional<std::string>> receive_message(MessageSocket& connection,
                                                 std::function<bool()> has_expired) {
  co_await until([&] { return connection.has_message_or_ended() || has_expired(); });
  co_return connection.take_message();
}

}  // namespace roundel

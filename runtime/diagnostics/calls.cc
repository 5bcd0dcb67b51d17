#include "runtime/diagnostics/calls.h"

#include <fmt/core.h>
#include <unistd.h>

namespace roundel {

std::string debug_server_name(const Topology& topology, int rank) {
  return fmt::format("status.{}.{}.{}", geteuid(), topology.name, rank);
}

Task<std::optional<std::string>> hear(MessageSocket& line, std::function<bool()> has_expired) {
  co_await until([&] { return line.has_message_or_ended() || has_expired(); });
  co_return line.take_message();
}

}  // namespace roundel

#include "runtime/journal/calls.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include "runtime/journal/dump.h"

namespace roundel {

std::string desk_name(const Topology& topology, int rank) {
  return fmt::format("status.{}.{}.{}", geteuid(), public_name_of(topology), rank);
}

Socket own_socket(const std::function<Descriptor()>& open) {
  return Socket::adopt([&] { return fcntl(open().get(), F_DUPFD_CLOEXEC, 0); });
}

Task<std::optional<std::string>> hear(Conversation& line, std::function<bool()> has_expired) {
  co_await until([&] { return line.has_message_or_ended() || has_expired(); });
  co_return line.take_message();
}

}  // namespace roundel

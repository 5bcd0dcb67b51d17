#include "base/net/socket_io.h"

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>

#include "base/wire.h"

namespace roundel {

std::optional<std::size_t> send_some(const Descriptor& socket, std::string_view bytes) {
  const ssize_t count = send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  if (count >= 0) return count;
  return errno == EAGAIN ? std::optional<std::size_t>(0) : std::nullopt;
}

std::optional<std::size_t> receive_some(const Descriptor& socket, std::span<char> into) {
  const ssize_t count = recv(socket.get(), into.data(), into.size(), 0);
  if (count > 0) return count;
  return count < 0 && errno == EAGAIN ? std::optional<std::size_t>(0) : std::nullopt;
}

bool receive_more(const Descriptor& socket, std::string& bytes, std::size_t size) {
  const std::size_t filled = bytes.size();
  bytes.resize(size);
  const std::optional<std::size_t> count = receive_some(socket, std::span(bytes).subspan(filled));
  bytes.resize(filled + count.value_or(0));
  return count.has_value();
}

bool wait_for_socket(const Descriptor& socket, short event, const Deadline& deadline) {
  pollfd watched{socket.get(), event, 0};
  while (poll(&watched, 1, kMaxSleep.count()) <= 0) {
    if (deadline.has_passed()) return false;
  }
  return true;
}

std::optional<std::string> receive_packet(const Descriptor& socket, std::size_t max_bytes,
                                          const Deadline& deadline) {
  std::string packet;
  if (!wait_for_socket(socket, POLLIN, deadline) || !receive_more(socket, packet, max_bytes)) {
    return std::nullopt;
  }
  return packet;
}

bool send_bytes(const Descriptor& socket, std::string_view bytes, const Deadline& deadline) {
  while (!bytes.empty()) {
    if (!wait_for_socket(socket, POLLOUT, deadline)) return false;
    const ssize_t sent = send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0) return false;
    bytes.remove_prefix(sent);
  }
  return true;
}

std::optional<std::string> receive_bytes(const Descriptor& socket, std::size_t size,
                                         const Deadline& deadline) {
  std::string bytes(size, '\0');
  for (std::size_t filled = 0; filled < size;) {
    if (!wait_for_socket(socket, POLLIN, deadline)) return std::nullopt;
    const ssize_t received = recv(socket.get(), &bytes[filled], size - filled, 0);
    if (received <= 0) return std::nullopt;
    filled += received;
  }
  return bytes;
}

std::optional<std::string> receive_frame(const Descriptor& socket, std::size_t max_bytes,
                                         const Deadline& deadline) {
  const std::optional<std::string> prefix = receive_bytes(socket, sizeof(std::uint32_t), deadline);
  if (!prefix) return std::nullopt;
  const auto length = Reader(*prefix).get<std::uint32_t>();
  return length <= max_bytes ? receive_bytes(socket, length, deadline) : std::nullopt;
}

}  // namespace roundel

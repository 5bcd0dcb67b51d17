#include "base/net/message_socket.h"

#include <sys/socket.h>

#include <array>

#include "base/net/socket_io.h"
#include "base/wire.h"

namespace roundel {
namespace {

using Length = std::uint32_t;
/// Larger than the largest exit notice, that of a rank in the maximum number of process sets.
constexpr Length kMaxMessageBytes = 16 << 20;

}  // namespace

void MessageSocket::send(std::string_view message) {
  if (!is_write_closed_) unsent_ += Writer().put_text(message).view();
}

bool MessageSocket::has_message_or_ended() {
  while (!unsent_.empty()) {
    const std::size_t count = send_some(socket_.descriptor(), unsent_).value_or(unsent_.size());
    unsent_.erase(0, count);
    if (count == 0 && !reactor_.is_ready(socket_, POLLOUT)) break;
  }
  if (is_closing_ && unsent_.empty() && !std::exchange(is_write_closed_, true)) {
    shutdown(socket_.get(), SHUT_WR);
  }
  while (!has_ended_ && reactor_.is_ready(socket_, POLLIN)) {
    std::array<char, 16384> block{};
    const std::optional<std::size_t> count = receive_some(socket_.descriptor(), block);
    unread_.append(block.data(), count.value_or(0));
    has_ended_ = !count;
  }
  return complete_length() || has_ended_;
}

std::optional<std::string> MessageSocket::take_message() {
  const std::optional<std::size_t> length = complete_length();
  if (!length) return std::nullopt;
  std::string message = unread_.substr(sizeof(Length), *length);
  unread_.erase(0, sizeof(Length) + *length);
  return message;
}

std::optional<std::size_t> MessageSocket::complete_length() {
  if (unread_.size() < sizeof(Length)) return std::nullopt;
  const auto length = Reader(unread_).get<Length>();
  has_ended_ |= length > kMaxMessageBytes;
  return unread_.size() >= sizeof(Length) + length ? std::optional(length) : std::nullopt;
}

}  // namespace roundel

#include "control/connect/acceptor.h"

#include <poll.h>

#include "base/net/socket_io.h"

namespace roundel {
namespace {

/// Beyond this many unauthenticated clients the oldest is dropped, so that they cannot exhaust the
/// file descriptors.
constexpr std::size_t kMaxUnauthenticated = 128;
/// Enough for a few lost packets, or a caller on a machine that is badly overloaded.
constexpr Seconds kHandshakeTimeout{20};

}  // namespace

Acceptor::Acceptor(Reactor& reactor, std::string name, Key key, int members, Handler handler)
    : reactor_(reactor),
      name_(std::move(name)),
      key_(std::move(key)),
      max_pending_(kMaxUnauthenticated + members),
      handler_(std::move(handler)) {}

// Accepts one client per reactor iteration, so that a flood of connections cannot evict a rank
// before its handshake is read.
Task<> Acceptor::accept_all(const Socket& listener) {
  while (true) {
    co_await until([&] { return reactor_.is_ready(listener, POLLIN); });
    if (Socket socket = listener.accept()) reactor_.spawn(run_handshake(std::move(socket)));
  }
}

Task<> Acceptor::run_handshake(Socket socket) {
  const std::uint64_t serial = next_serial_++;
  pending_.insert(serial);
  if (pending_.size() > max_pending_) pending_.erase(pending_.begin());
  const auto has_expired = [&, deadline = after(kHandshakeTimeout)] {
    return reactor_.is_past(deadline) || !pending_.contains(serial);
  };
  const std::string challenge = Handshake::make_challenge(name_);
  co_await reactor_.send(socket, challenge, has_expired);
  const auto request = co_await reactor_.receive(socket, Handshake::kRequestBytes, has_expired);
  pending_.erase(serial);
  if (!request) co_return;

  Handshake handshake(key_, challenge);
  const std::optional<Hello> hello = handshake.read_request(*request);
  has_rejected_ |= !hello;
  const std::string reply =
      hello ? handshake.make_reply() : std::string(Handshake::kReplyBytes, '\0');
  if (send_some(socket.descriptor(), reply) == reply.size() && hello) {
    handler_({std::move(socket), *hello, handshake.session_key()});
  }
}

}  // namespace roundel

#include "control/connect/acceptor.h"

#include <poll.h>

#include "base/net/socket_io.h"

namespace roundel {
namespace {

/// Beyond this many, the oldest is dropped, so that strangers cannot use up the descriptors.
constexpr std::size_t kMostStrangers = 128;
/// Enough for a few lost packets, or a caller on a machine that is badly overloaded.
constexpr Seconds kTimeToProve{20};

}  // namespace

Acceptor::Acceptor(Reactor& reactor, std::string name, Key key, int members, Handler handler)
    : reactor_(reactor),
      name_(std::move(name)),
      key_(std::move(key)),
      most_unproven_(kMostStrangers + members),
      handler_(std::move(handler)) {}

// One caller for each turn of the reactor, so that a flood cannot push a member out unheard.
Task<> Acceptor::accept_all(const Socket& listener) {
  while (true) {
    co_await until([&] { return reactor_.is_ready(listener, POLLIN); });
    if (Socket socket = listener.accept()) reactor_.spawn(shake_hands(std::move(socket)));
  }
}

Task<> Acceptor::shake_hands(Socket socket) {
  const std::uint64_t serial = callers_++;
  unproven_.insert(serial);
  if (unproven_.size() > most_unproven_) unproven_.erase(unproven_.begin());
  const auto has_expired = [&, deadline = after(kTimeToProve)] {
    return reactor_.is_past(deadline) || !unproven_.contains(serial);
  };
  const std::string challenge = Handshake::make_challenge(name_);
  co_await reactor_.send(socket, challenge, has_expired);
  const auto request = co_await reactor_.receive(socket, Handshake::kRequestBytes, has_expired);
  unproven_.erase(serial);
  if (!request) co_return;

  Handshake handshake(key_, challenge);
  const std::optional<Hello> hello = handshake.read_request(*request);
  has_refused_ |= !hello;
  const std::string reply =
      hello ? handshake.make_reply() : std::string(Handshake::kReplyBytes, '\0');
  if (send_some(socket.descriptor(), reply) == reply.size() && hello) {
    handler_({std::move(socket), *hello, handshake.session_key()});
  }
}

}  // namespace roundel

#include "control/connect/dialer.h"

#include <fmt/format.h>
#include <poll.h>

#include <algorithm>
#include <system_error>

#include "base/net/socket_io.h"

namespace roundel {
namespace {

constexpr Seconds kMinBackoff{0.001};
constexpr Seconds kBackoffAfterRejection{2};
/// A listener that is flooded with unauthenticated clients may drop a rank, which then retries.
constexpr int kMaxHandshakes = 5;

}  // namespace

void Dialer::add(std::string address, std::function<Socket()> connect) {
  Attempt& attempt = attempts_.emplace_back();
  attempt.address = std::move(address);
  attempt.connect = std::move(connect);
  attempt.strand.emplace(dial_with_retries(attempt));
}

bool Dialer::is_over() {
  const auto has_ended = [](const Attempt& attempt) { return attempt.strand.value().done(); };
  // Repeats until nothing advances, since the end of one handshake lets the next begin.
  for (bool moved = true; moved;) {
    moved = false;
    for (Attempt& attempt : attempts_) {
      if (!connection_ && !has_ended(attempt)) moved |= attempt.strand.value().advance();
    }
  }
  return connection_ || (!options_.max_backoff && std::ranges::all_of(attempts_, has_ended));
}

bool Dialer::is_refused() const {
  return !attempts_.empty() && std::ranges::all_of(attempts_, &Attempt::has_other_key);
}

std::string Dialer::problems() const {
  std::vector<std::string> parts;
  for (const Attempt& attempt : attempts_) {
    parts.push_back(attempt.address + ": " + attempt.problem);
  }
  return fmt::to_string(fmt::join(parts, "; "));
}

Task<> Dialer::dial_with_retries(Attempt& attempt) {
  Seconds pause = kMinBackoff;
  for (int handshakes = 0;;) {
    Socket socket = attempt.connect();
    const std::optional<std::string> challenge = co_await read_challenge(attempt, socket);
    if (challenge) {
      ++handshakes;
      co_await run_handshake(attempt, std::move(socket), *challenge);
    }
    socket = {};
    if (connection_) co_return;
    if (options_.max_backoff) {
      pause = std::min(2 * pause, *options_.max_backoff);
    } else if (!challenge || attempt.has_other_key || handshakes == kMaxHandshakes) {
      co_return;
    }
    co_await reactor_.pause(attempt.has_other_key ? kBackoffAfterRejection : pause);
  }
}

Task<std::optional<std::string>> Dialer::read_challenge(Attempt& attempt, const Socket& socket) {
  const std::string banner = banner_of(options_.listener_name);
  const std::size_t size = banner.size() + Handshake::kNonceBytes;
  const Clock::time_point deadline = after(options_.reply_timeout);
  std::string received;
  int error = socket.error();
  while (socket && error == 0) {
    co_await until([&] { return reactor_.is_ready(socket, POLLIN) || reactor_.is_past(deadline); });
    error = socket.error();
    if (error != 0) break;
    if (!receive_more(socket.descriptor(), received, size)) {
      attempt.problem = "it hung up";
    } else if (!banner.starts_with(std::string_view(received).substr(0, banner.size()))) {
      attempt.problem = "something else answers there, or another version of Roundel";
    } else if (received.size() == size) {
      co_return received;
    } else if (Clock::now() >= deadline) {
      attempt.problem = "no answer";
    } else {
      continue;
    }
    break;
  }
  if (error != 0) attempt.problem = std::generic_category().message(error);
  co_return std::nullopt;
}

Task<> Dialer::run_handshake(Attempt& attempt, Socket socket, std::string challenge) {
  co_await until([this] { return !is_in_handshake_; });
  is_in_handshake_ = true;
  const auto has_expired = [this, deadline = after(options_.reply_timeout)] {
    return reactor_.is_past(deadline);
  };
  Handshake handshake(options_.key(), std::move(challenge));
  const std::string request = handshake.make_request(options_.hello);
  co_await reactor_.send(socket, request, has_expired);
  const auto reply = co_await reactor_.receive(socket, Handshake::kReplyBytes, has_expired);
  is_in_handshake_ = false;
  attempt.has_other_key = reply && !handshake.accepts_reply(*reply);
  if (!reply) {
    attempt.problem = "it broke off the handshake";
  } else if (attempt.has_other_key) {
    attempt.problem = "it has another secret";
  } else {
    attempt.problem.clear();
    connection_ = {std::move(socket), options_.hello, handshake.session_key()};
  }
}

}  // namespace roundel

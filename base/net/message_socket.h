#pragma once

#include <optional>
#include <string>

#include "base/net/reactor.h"

namespace roundel {

/// Messages of any length in both directions of a socket, for a task of the reactor.
class MessageSocket {
 public:
  MessageSocket(Reactor& reactor, Socket socket) : reactor_(reactor), socket_(std::move(socket)) {}

  void say(std::string_view message);
  /// Hangs up once all is said. Closing the socket outright could discard the last of it.
  void end() { is_ending_ = true; }
  /// The condition to wait for. It also does the sending and receiving.
  bool has_message_or_ended();
  std::optional<std::string> take_message();
  /// Whether the peer has hung up, or has stopped making sense.
  bool has_ended() const { return has_ended_; }

 private:
  std::optional<std::size_t> complete_length();

  Reactor& reactor_;
  Socket socket_;
  std::string unsent_;
  std::string unread_;
  bool is_ending_ = false;
  bool is_mute_ = false;
  bool has_ended_ = false;
};

}  // namespace roundel

#pragma once

#include <optional>
#include <string>

#include "base/net/reactor.h"

namespace roundel {

/// Sends and receives length-prefixed messages without blocking, from a task of the reactor.
class MessageSocket {
 public:
  MessageSocket(Reactor& reactor, Socket socket) : reactor_(reactor), socket_(std::move(socket)) {}

  void send(std::string_view message);
  /// Shuts down the write side once all queued messages are sent. Closing the socket outright could
  /// discard the last ones.
  void close_after_sending() { is_closing_ = true; }
  /// The condition to wait for with `until`. Each call also makes progress on sending and
  /// receiving.
  bool has_message_or_ended();
  std::optional<std::string> take_message();
  /// Whether the peer has disconnected, or has announced a message that is too long.
  bool has_ended() const { return has_ended_; }

 private:
  std::optional<std::size_t> complete_length();

  Reactor& reactor_;
  Socket socket_;
  std::string unsent_;
  std::string unread_;
  bool is_closing_ = false;
  bool is_write_closed_ = false;
  bool has_ended_ = false;
};

}  // namespace roundel

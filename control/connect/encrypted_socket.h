#pragma once

#include "base/clock.h"
#include "base/net/socket_io.h"
#include "base/wire.h"
#include "control/connect/handshake.h"

namespace roundel {

/// Whole messages over a connection. Whoever relays the handshake between two members can neither
/// read them nor add any.
class EncryptedSocket {
 public:
  enum class Side : bool { caller, listener };

  EncryptedSocket(Connection connection, Side side)
      : socket_(std::move(connection.socket)),
        outgoing_(connection.session_key.derive(side == Side::caller ? "up" : "down")),
        incoming_(connection.session_key.derive(side == Side::caller ? "down" : "up")) {}

  const Socket& socket() const { return socket_; }

  /// Both fail if the peer hangs up or patience runs out.
  bool send(std::string_view message, const Deadline& deadline) {
    return send_bytes(socket_.descriptor(), Writer().put_text(outgoing_.encrypt(message)).view(),
                      deadline);
  }
  std::optional<std::string> receive(std::size_t longest, const Deadline& deadline) {
    const auto frame = receive_frame(socket_.descriptor(), longest + Cipher::kOverhead, deadline);
    return frame ? incoming_.decrypt(*frame) : std::nullopt;
  }

 private:
  Socket socket_;
  Cipher outgoing_;
  Cipher incoming_;
};

}  // namespace roundel

#pragma once

#include "base/clock.h"
#include "base/net/socket_io.h"
#include "base/wire.h"
#include "control/connect/handshake.h"

namespace roundel {

/// Sends and receives encrypted messages over an authenticated connection. A relay between two
/// ranks can neither read messages nor inject any.
class EncryptedSocket {
 public:
  enum class Side : bool { client, server };

  EncryptedSocket(Connection connection, Side side)
      : socket_(std::move(connection.socket)),
        outgoing_(connection.session_key.derive(side == Side::client ? "up" : "down")),
        incoming_(connection.session_key.derive(side == Side::client ? "down" : "up")) {}

  const Socket& socket() const { return socket_; }

  /// These fail if the peer disconnects or the deadline passes.
  bool send(std::string_view message, const Deadline& deadline) {
    return send_bytes(socket_.descriptor(), Writer().put_text(outgoing_.encrypt(message)).view(),
                      deadline);
  }
  std::optional<std::string> receive(std::size_t max_bytes, const Deadline& deadline) {
    const auto frame = receive_frame(socket_.descriptor(), max_bytes + Cipher::kOverhead, deadline);
    return frame ? incoming_.decrypt(*frame) : std::nullopt;
  }

 private:
  Socket socket_;
  Cipher outgoing_;
  Cipher incoming_;
};

}  // namespace roundel

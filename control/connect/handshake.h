// The challenge-response handshake that begins every connection between ranks. Each side proves
// that it has the key, without sending it.
//
//     server   challenge   its banner and a nonce
//     client   request     a nonce, its `Hello`, and a signature of the challenge and those two
//     server   reply       its own signature of the same, or zeros if the client's was wrong
//
// Every message has a fixed size, so not even a length is trusted before authentication. The client
// signs first, so that merely connecting to a server yields nothing to guess the key from.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/net/socket.h"
#include "control/connect/crypto.h"

namespace roundel {

/// Identifies the client, and which of its connections this is.
struct Hello {
  int rank = 0;
  int size = 1;
  int tag = 0;
  int stripe = 0;
};

/// A socket whose peer has authenticated.
struct Connection {
  Socket socket;
  /// What the client sent.
  Hello hello;
  /// Known only to the two ends, and different for each connection.
  Key session_key;
};

/// The server's first bytes. They name the listener, so that a client can tell whether an address
/// leads to the right one.
std::string banner_of(std::string_view listener_name);

/// One side's state during a handshake.
class Handshake {
 public:
  static constexpr std::size_t kNonceBytes = 16;
  static constexpr std::size_t kRequestBytes = kNonceBytes + sizeof(Hello) + Key::kSignatureBytes;
  static constexpr std::size_t kReplyBytes = Key::kSignatureBytes;

  static std::string make_challenge(std::string_view listener_name);

  Handshake(Key key, std::string challenge)
      : key_(std::move(key)), transcript_(std::move(challenge)) {}

  /// The client's two steps.
  std::string make_request(const Hello& hello);
  bool accepts_reply(std::string_view reply) const;

  /// The server's two steps. `read_request` returns nothing unless the signature is valid.
  std::optional<Hello> read_request(std::string_view request);
  std::string make_reply() const;

  Key session_key() const { return key_.derive("session" + transcript_); }

 private:
  Key key_;
  std::string transcript_;
};

}  // namespace roundel

// The handshake that begins every connection between ranks. Each side proves that it has the key,
// and neither sends it.
//
//     listener   challenge   its banner, and a nonce
//     caller     request     a nonce, its hello, and a signature of the challenge and of those two
//     listener   reply       another signature of the same, or zeros if the caller's was wrong
//
// Every message has a fixed size, so not even a length is taken from a stranger. The caller signs
// first, so that merely connecting to a listener yields nothing to guess the key from.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/net/socket.h"
#include "control/connect/crypto.h"

namespace roundel {

/// Who calls, and for what.
struct Hello {
  int rank = 0;
  int size = 1;
  int tag = 0;
  int stripe = 0;
};

/// A socket whose other end has proved the key.
struct Connection {
  Socket socket;
  /// The caller's.
  Hello hello;
  /// Known to the two ends, and new for each connection.
  Key session_key;
};

/// Says which listener this is, so that a caller knows whether an address leads to the right one.
std::string banner_of(std::string_view listener_name);

/// What one side has seen of a handshake so far.
class Handshake {
 public:
  static constexpr std::size_t kNonceBytes = 16;
  static constexpr std::size_t kRequestBytes = kNonceBytes + sizeof(Hello) + Key::kSignatureBytes;
  static constexpr std::size_t kReplyBytes = Key::kSignatureBytes;

  static std::string make_challenge(std::string_view listener_name);

  Handshake(Key key, std::string challenge)
      : key_(std::move(key)), transcript_(std::move(challenge)) {}

  /// The caller's two steps.
  std::string make_request(const Hello& hello);
  bool accepts_reply(std::string_view reply) const;

  /// The listener's two steps. The first gives nothing unless the signature is right.
  std::optional<Hello> read_request(std::string_view request);
  std::string make_reply() const;

  Key session_key() const { return key_.derive("session" + transcript_); }

 private:
  Key key_;
  std::string transcript_;
};

}  // namespace roundel

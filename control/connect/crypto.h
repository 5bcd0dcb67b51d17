// Thin wrappers over libsodium, which provides all of Roundel's cryptography.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct crypto_secretstream_xchacha20poly1305_state;  // NOLINT(readability-identifier-naming)

namespace roundel {

std::string random_bytes(std::size_t count);

/// A key for HMAC-SHA-256. It may have any length.
class Key {
 public:
  static constexpr std::size_t kSignatureBytes = 32;

  Key() = default;
  explicit Key(std::string bytes) : bytes_(std::move(bytes)) {}

  std::string sign(std::string_view message) const;
  /// Compares in constant time.
  bool verifies(std::string_view message, std::string_view signature) const;
  /// Derives a key for one purpose. It reveals nothing about this key.
  Key derive(std::string_view purpose) const { return Key(sign(purpose)); }

 private:
  std::string bytes_;
};

/// One direction of an encrypted connection. The sender only encrypts and the receiver only
/// decrypts. Messages cannot be changed, dropped, repeated or reordered unnoticed.
class Cipher {
 public:
  /// How much longer than its message a ciphertext can be.
  static constexpr std::size_t kOverhead = 64;

  explicit Cipher(const Key& key);

  std::string encrypt(std::string_view message);
  /// Returns nothing unless the ciphertext is the peer's next message, unmodified.
  std::optional<std::string> decrypt(std::string_view ciphertext);

 private:
  std::string key_;
  /// Null until the first message, which carries the stream's header.
  std::shared_ptr<crypto_secretstream_xchacha20poly1305_state> state_;
};

/// A key pair for sealed boxes: anyone with the public key can encrypt a message that only this
/// object can decrypt.
class KeyPair {
 public:
  KeyPair();

  const std::string& public_key() const { return public_key_; }
  static std::string seal(std::string_view message, std::string_view public_key);
  std::optional<std::string> open(std::string_view sealed) const;

 private:
  std::string public_key_;
  std::string private_key_;
};

}  // namespace roundel

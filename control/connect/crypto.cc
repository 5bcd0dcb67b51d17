#include "control/connect/crypto.h"

#include <sodium.h>

#include "base/errors.h"

namespace roundel {
namespace {

constexpr std::size_t kHeaderBytes = crypto_secretstream_xchacha20poly1305_HEADERBYTES;
constexpr std::size_t kTagBytes = crypto_secretstream_xchacha20poly1305_ABYTES;
static_assert(Cipher::kOverhead >= kHeaderBytes + kTagBytes);
static_assert(Key::kSignatureBytes == crypto_auth_hmacsha256_BYTES);
static_assert(Key::kSignatureBytes == crypto_secretstream_xchacha20poly1305_KEYBYTES);

void start_sodium() {
  static const int result = sodium_init();
  if (result < 0) fail(ErrorCode::system, "libsodium could not start");
}

const unsigned char* input(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.empty() ? "" : text.data());
}

unsigned char* output(std::string& text) { return reinterpret_cast<unsigned char*>(text.data()); }

}  // namespace

std::string random_bytes(std::size_t count) {
  start_sodium();
  std::string bytes(count, '\0');
  randombytes_buf(bytes.data(), count);
  return bytes;
}

std::string Key::sign(std::string_view message) const {
  start_sodium();
  std::string signature(kSignatureBytes, '\0');
  crypto_auth_hmacsha256_state state;
  crypto_auth_hmacsha256_init(&state, input(bytes_), bytes_.size());
  crypto_auth_hmacsha256_update(&state, input(message), message.size());
  crypto_auth_hmacsha256_final(&state, output(signature));
  return signature;
}

bool Key::verifies(std::string_view message, std::string_view signature) const {
  return signature.size() == kSignatureBytes &&
         sodium_memcmp(sign(message).data(), signature.data(), kSignatureBytes) == 0;
}

Cipher::Cipher(const Key& key) : key_(key.sign("cipher")) {}

std::string Cipher::encrypt(std::string_view message) {
  const std::size_t start = state_ ? 0 : kHeaderBytes;
  std::string ciphertext(start + message.size() + kTagBytes, '\0');
  if (!state_) {
    state_ = std::make_shared<crypto_secretstream_xchacha20poly1305_state>();
    crypto_secretstream_xchacha20poly1305_init_push(state_.get(), output(ciphertext), input(key_));
  }
  crypto_secretstream_xchacha20poly1305_push(state_.get(), output(ciphertext) + start, nullptr,
                                             input(message), message.size(), nullptr, 0, 0);
  return ciphertext;
}

std::optional<std::string> Cipher::decrypt(std::string_view ciphertext) {
  const std::size_t start = state_ ? 0 : kHeaderBytes;
  if (ciphertext.size() < start + kTagBytes) return std::nullopt;
  if (!state_) {
    state_ = std::make_shared<crypto_secretstream_xchacha20poly1305_state>();
    crypto_secretstream_xchacha20poly1305_init_pull(state_.get(), input(ciphertext), input(key_));
  }
  ciphertext.remove_prefix(start);
  std::string message(ciphertext.size() - kTagBytes, '\0');
  if (crypto_secretstream_xchacha20poly1305_pull(state_.get(), output(message), nullptr, nullptr,
                                                 input(ciphertext), ciphertext.size(), nullptr,
                                                 0) != 0) {
    return std::nullopt;
  }
  return message;
}

KeyPair::KeyPair()
    : public_key_(crypto_box_PUBLICKEYBYTES, '\0'), private_key_(crypto_box_SECRETKEYBYTES, '\0') {
  start_sodium();
  crypto_box_keypair(output(public_key_), output(private_key_));
}

std::string KeyPair::seal(std::string_view message, std::string_view public_key) {
  start_sodium();
  std::string sealed(message.size() + crypto_box_SEALBYTES, '\0');
  if (public_key.size() != crypto_box_PUBLICKEYBYTES ||
      crypto_box_seal(output(sealed), input(message), message.size(), input(public_key)) != 0) {
    fail(ErrorCode::system, "a peer's public key is not valid");
  }
  return sealed;
}

std::optional<std::string> KeyPair::open(std::string_view sealed) const {
  if (sealed.size() < crypto_box_SEALBYTES) return std::nullopt;
  std::string message(sealed.size() - crypto_box_SEALBYTES, '\0');
  if (crypto_box_seal_open(output(message), input(sealed), sealed.size(), input(public_key_),
                           input(private_key_)) != 0) {
    return std::nullopt;
  }
  return message;
}

}  // namespace roundel

#include "control/connect/handshake.h"

#include <fmt/core.h>

#include "base/wire.h"

namespace roundel {

// The number is the version of the protocol that follows.
std::string banner_of(std::string_view listener_name) {
  return fmt::format("Roundel 2 {:<40}\n", listener_name);
}

std::string Handshake::make_challenge(std::string_view listener_name) {
  return banner_of(listener_name) + random_bytes(kNonceBytes);
}

// Each side signs with its own label, so that a signature cannot be reflected back to its sender.
std::string Handshake::make_request(const Hello& hello) {
  const std::string body = random_bytes(kNonceBytes) + Writer().put(hello).bytes();
  transcript_ += body;
  return body + key_.sign("caller" + transcript_);
}

bool Handshake::accepts_reply(std::string_view reply) const {
  return key_.verifies("listener" + transcript_, reply);
}

std::optional<Hello> Handshake::read_request(std::string_view request) {
  if (request.size() != kRequestBytes) return std::nullopt;
  const std::string_view body = request.substr(0, kNonceBytes + sizeof(Hello));
  transcript_ += body;
  if (!key_.verifies("caller" + transcript_, request.substr(body.size()))) return std::nullopt;
  const auto hello = Reader(body.substr(kNonceBytes)).get<Hello>();
  return hello.rank >= 0 && hello.rank < hello.size ? std::optional(hello) : std::nullopt;
}

std::string Handshake::make_reply() const { return key_.sign("listener" + transcript_); }

}  // namespace roundel

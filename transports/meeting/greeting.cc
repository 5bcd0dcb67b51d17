#include "transports/meeting/greeting.h"

#include "base/errors.h"
#include "base/wire.h"

namespace roundel {

std::string encode_greeting(std::string_view secret, Seat seat) {
  std::string padded(secret);
  padded.resize(kLongestSecret);
  return padded + Writer().put(seat).bytes();
}

std::optional<Seat> decode_greeting(std::string_view bytes, std::string_view secret) {
  if (bytes.size() != kGreetingBytes) return std::nullopt;
  if (!starts_with_secret(bytes, encode_greeting(secret, {}).substr(0, kLongestSecret))) {
    return std::nullopt;
  }
  const auto seat = Reader(bytes.substr(kLongestSecret)).get<Seat>();
  return seat.rank >= 0 && seat.rank < seat.size ? std::optional(seat) : std::nullopt;
}

std::string encode_notice(const Notice& notice) {
  return static_cast<char>(notice.kind) + notice.text.substr(0, Notice::kLongest - 1);
}

std::optional<Notice> decode_notice(std::string_view bytes) {
  if (bytes.empty() || bytes.size() > Notice::kLongest) return std::nullopt;
  const auto kind = Reader(bytes).get<Notice::Kind>();
  if (kind > Notice::Kind::gave_up) return std::nullopt;
  return Notice{kind, std::string(bytes.substr(1))};
}

std::vector<std::string> decode_messages(std::string_view bytes, int count) {
  Reader reader(bytes);
  std::vector<std::string> messages(count);
  for (std::string& message : messages) message = reader.get_text();
  if (!reader.done()) fail(ErrorCode::system, "rank 0 sent more messages than there are ranks");
  return messages;
}

}  // namespace roundel

// What is said at a rendezvous. Rank 0 opens with the banner, a newcomer answers with a greeting,
// and rank 0 sends notices until the job starts.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "transports/meeting/secret.h"

namespace roundel {

/// Its number is the version of all that follows.
inline constexpr std::string_view kRendezvousBanner = "Roundel rendezvous 1\n";

/// A rank's place in its job.
struct Seat {
  int rank = 0;
  int size = 1;
};

/// The secret is padded, so that not even a length is taken from a stranger.
inline constexpr std::size_t kGreetingBytes = kLongestSecret + sizeof(Seat);

std::string encode_greeting(std::string_view secret, Seat seat);
/// Nothing unless the greeting has the secret, which is compared in constant time.
std::optional<Seat> decode_greeting(std::string_view bytes, std::string_view secret);

struct Notice {
  enum class Kind : std::uint8_t { waiting, start, wrong_secret, misconfigured, gave_up };
  static constexpr std::size_t kLongest = 1024;

  Kind kind{};
  std::string text{};
};

std::string encode_notice(const Notice& notice);
std::optional<Notice> decode_notice(std::string_view bytes);

/// Splits an allgather's answer. Throws unless it holds exactly `count` messages.
std::vector<std::string> decode_messages(std::string_view bytes, int count);

}  // namespace roundel

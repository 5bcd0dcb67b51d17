// What rank 0 says at a rendezvous: notices until the job starts, and then the results of gathers.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace roundel {

struct Notice {
  enum class Kind : std::uint8_t { waiting, start, misconfigured, gave_up };
  static constexpr std::size_t kLongest = 1024;

  Kind kind{};
  std::string text{};
};

std::string encode_notice(const Notice& notice);
std::optional<Notice> decode_notice(std::string_view bytes);

/// Splits an allgather's answer. Throws unless it holds exactly `count` messages.
std::vector<std::string> decode_messages(std::string_view bytes, int count);

}  // namespace roundel

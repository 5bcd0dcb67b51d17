// The messages that rank 0 sends during a rendezvous: its status until the job starts, and then the
// results of allgathers.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace roundel {

struct RendezvousStatus {
  enum class Kind : std::uint8_t { waiting, start, misconfigured, timed_out };
  static constexpr std::size_t kMaxBytes = 1024;

  Kind kind{};
  std::string text{};
};

std::string encode_status(const RendezvousStatus& status);
std::optional<RendezvousStatus> decode_status(std::string_view bytes);

/// Splits the result of an allgather. Throws unless it holds exactly `count` messages.
std::vector<std::string> decode_messages(std::string_view bytes, int count);

}  // namespace roundel

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "roundel/request.h"

namespace roundel {

/// What a rank has done since it started.
struct Stats {
  struct Tally {
    std::int64_t operations = 0;
    std::int64_t bytes = 0;
  };

  /// Those that have succeeded. A group counts as one, and so does a join.
  std::int64_t operations = 0;
  std::int64_t failures = 0;
  std::int64_t in_flight = 0;
  /// The size of this rank's inputs to `operations`.
  std::int64_t bytes = 0;
  /// Rounds of negotiation.
  std::int64_t rounds = 0;
  /// Operations that were fused share one.
  std::int64_t transfers = 0;
  /// How long this rank had announced an operation that a peer had not, summed over process sets.
  double waiting_seconds = 0;
  double transfer_seconds = 0;
  /// How long the program waited for operations, summed over its threads.
  double blocked_seconds = 0;
  /// `operations` and `bytes`, by the value of their `Collective`.
  std::array<Tally, static_cast<std::size_t>(Collective::receive) + 1> by_collective{};
};

}  // namespace roundel

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "roundel/request.h"

namespace roundel {

/// A rank's counters since it started.
struct Stats {
  struct Tally {
    std::int64_t operations = 0;
    std::int64_t bytes = 0;
  };

  /// Operations that have succeeded. A group counts as one, and so does a join.
  std::int64_t operations = 0;
  std::int64_t failures = 0;
  std::int64_t in_flight = 0;
  /// The size of this rank's inputs to `operations`.
  std::int64_t bytes = 0;
  /// Rounds of negotiation.
  std::int64_t rounds = 0;
  /// Data transfers. Operations that were fused count as one.
  std::int64_t transfers = 0;
  /// How long this rank waited for peers to submit its operations, summed over process sets.
  double waiting_seconds = 0;
  double transfer_seconds = 0;
  /// How long the program waited for operations, summed over its threads.
  double blocked_seconds = 0;
  /// `operations` and `bytes`, by the value of their `Collective`.
  std::array<Tally, static_cast<std::size_t>(Collective::receive) + 1> by_collective{};
};

}  // namespace roundel

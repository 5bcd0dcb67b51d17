// The counters behind `roundel top`, the metrics and the straggler warning.
#pragma once

#include <cstdint>

namespace roundel {

/// A rank's totals since it started. Those without a comment are as in `Stats`.
struct Counters {
  /// When they were read, and when the last step ended, in seconds since the start.
  double time = 0;
  double last_step_time = 0;
  /// How long the last step took.
  double last_step_seconds = 0;
  std::int64_t steps = 0;
  std::int64_t operations = 0;
  std::int64_t failures = 0;
  std::int64_t in_flight = 0;
  std::int64_t bytes = 0;
  /// The time in which a peer had yet to submit one of this rank's collectives, or the program was
  /// blocked on a send or a receive. Overlapping waits count once. It includes waits still going
  /// on.
  double peer_wait_seconds = 0;
  double transfer_seconds = 0;
  double blocked_seconds = 0;
};

/// How fast a rank's counters rose between two readings.
struct Rates {
  static Rates between(const Counters& earlier, const Counters& later);

  double steps_per_second = 0;
  double operations_per_second = 0;
  double bytes_per_second = 0;
  /// The fraction of the time that it waited for peers.
  double waiting_share = 0;
};

}  // namespace roundel

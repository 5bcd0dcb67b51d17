// What the journal notes on an operation while it is in flight.
#pragma once

#include <cstdint>

#include "base/clock.h"
#include "runtime/watchdog/wait_state.h"

namespace roundel {

struct Operation;

/// Where an operation stands among the others. The recorder's lock guards it.
struct Serial {
  ControllerId set;
  /// Counts this rank's submissions.
  std::int64_t index = 0;
  /// Counts the set's matches, so all members agree on it. Negative until there is one.
  std::int64_t sequence = -1;
  Clock::time_point submitted;
};

/// The way through the engine, whose holder alone uses it. A phase that was not timed is zero.
struct Phases {
  Clock::time_point announced;
  /// The last member's announcement arrived.
  Clock::time_point answered;
  Clock::time_point matched;
  Clock::time_point began;
  Clock::time_point transferred;
  /// Negative but for the first of the operations that were fused.
  std::int64_t batch_bytes = -1;
};

struct Trail {
  Serial serial;
  Phases phases;
  /// The neighbours in the recorder's list of open operations.
  Operation* older = nullptr;
  Operation* newer = nullptr;
  /// Whether the call that submits it also waits for it.
  bool is_blocking = false;
};

}  // namespace roundel

// The fields that `Diagnostics` keeps inside each operation while it is in flight.
#pragma once

#include <cstdint>

#include "base/clock.h"
#include "runtime/watchdog/wait_state.h"

namespace roundel {

struct Operation;

/// An operation's process set and sequence numbers. The recorder's lock guards them.
struct SequenceInfo {
  ControllerId set;
  /// Its position among this rank's submissions.
  std::int64_t index = 0;
  /// Its position among the set's matches, on which all members agree. Negative until it is
  /// matched.
  std::int64_t sequence = -1;
  Clock::time_point submitted;
};

/// When an operation reached each phase, or zero if that was not timed. Only the engine's holder
/// uses it.
struct PhaseTimes {
  Clock::time_point announced;
  /// When the last member's announcement arrived.
  Clock::time_point answered;
  Clock::time_point matched;
  Clock::time_point began;
  Clock::time_point transferred;
  /// The size of the fused batch. It is set only on the batch's first operation, and otherwise
  /// negative.
  std::int64_t batch_bytes = -1;
};

struct OperationTrace {
  SequenceInfo order;
  PhaseTimes phases;
  /// The neighbours in the recorder's list of open operations.
  Operation* older = nullptr;
  Operation* newer = nullptr;
  /// Whether the call that submits it also waits for it.
  bool is_blocking = false;
};

}  // namespace roundel

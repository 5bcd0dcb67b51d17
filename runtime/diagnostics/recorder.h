// The flight recorder, and the snapshots that dumps are written from.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "roundel/stats.h"
#include "runtime/diagnostics/counters.h"
#include "runtime/diagnostics/operation_record.h"
#include "runtime/diagnostics/stopwatch.h"
#include "runtime/negotiation/match.h"
#include "runtime/spin_lock.h"
#include "transports/channel.h"

namespace roundel {

/// What the recorder keeps of one controller.
struct SetRecord {
  ControllerId name;
  std::vector<int> members;
  /// The next sequence number.
  std::int64_t matched = 0;
  /// The submission index of its latest operation.
  std::int64_t latest = 0;
  /// Since when this rank has been waiting for a member, or zero.
  Clock::time_point waiting_since{};
  /// Whether it now counts towards `Counters::peer_wait_seconds`.
  bool awaits_peers = false;
};

/// A copy of the recorder, as it was at one moment.
struct Snapshot {
  std::vector<SetRecord> sets;
  /// In the order of their submission.
  std::vector<OperationRecord> operations;
  Stats stats;
  int blocked_threads = 0;
};

/// Holds the open operations, the most recently finished ones, and the counters. It is thread-safe.
///
/// An open operation is only linked into a list, and is copied to a ring buffer when it ends. So a
/// stuck operation stays on record however many others finish after it.
class Recorder {
 public:
  static constexpr std::int64_t kKept = 2000;

  std::shared_ptr<SetRecord> add_set(const ChannelKey& key);

  void open(Operation& operation, SetRecord& set, Clock::time_point now);
  void announce(SetRecord& set, Clock::time_point now);
  /// Ends a round. `waits_on` says that announcements of this rank are still unmatched.
  void match(SetRecord& set, std::span<const Match> ready, bool waits_on, Clock::time_point now);
  /// Between rounds: whether this rank has announced operations that are unmatched.
  void set_awaits_peers(SetRecord& set, bool awaits);
  void count_transfer(Clock::duration time);
  void close(std::span<Operation* const> operations, Clock::time_point now);
  /// Replaces all of the calls above for an operation that completed on the fast path.
  void record_fast_path(Operation& operation, SetRecord& set, Clock::time_point now);
  /// The same for an operation on which `open` has already been called.
  void close_fast_path(Operation& operation, SetRecord& set, Clock::time_point now);

  void begin_blocking(const Operation& operation, Clock::time_point now);
  void end_blocking(const Operation& operation, Clock::time_point since, Clock::time_point now);
  /// Returns the step's number, or nothing if this is another optimizer's part of the same step.
  std::optional<std::int64_t> count_step(const void* optimizer, Clock::time_point now);

  Stats stats() const;
  Counters counters() const;
  /// Copies at most the last `finished` operations that finished, and the `open` oldest open ones.
  Snapshot snapshot(std::int64_t finished, std::int64_t open) const;
  /// How many operations of the global process set have been matched.
  std::int64_t world_sequence() const;
  /// Whether the first `sequence` of those have finished on this rank.
  bool has_finished(std::int64_t sequence) const;

 private:
  void number(Operation& operation, SetRecord& set, Clock::time_point now);
  void remember(const Operation& operation, Clock::time_point now);
  void remember_fast_path(Operation& operation, SetRecord& set, Clock::time_point now);
  void unlink(const Operation& operation);
  void time_peer_wait(SetRecord& set, bool awaits, Clock::time_point now);
  Stats totals() const;

  mutable SpinLock lock_;
  Operation* oldest_ = nullptr;
  Operation* newest_ = nullptr;
  std::int64_t submitted_ = 0;
  std::int64_t finished_ = 0;
  int blocked_threads_ = 0;
  Stats stats_;
  Stopwatch peer_wait_;
  Clock::time_point started_ = Clock::now();
  Clock::time_point last_step_ = started_;
  Clock::duration last_step_length_{};
  std::int64_t steps_ = 0;
  /// The optimizers that have stepped since a step was last counted.
  std::vector<const void*> stepped_;
  std::vector<OperationRecord> ring_ = std::vector<OperationRecord>(kKept);
  /// The global process set is the first.
  std::vector<std::shared_ptr<SetRecord>> sets_;
};

}  // namespace roundel

#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "roundel/stats.h"
#include "runtime/diagnostics/entry.h"
#include "runtime/negotiation/match.h"
#include "transports/channel.h"

namespace roundel {

/// What the recorder knows of a team.
struct SetLog {
  ControllerId name;
  std::vector<int> members;
  /// The next sequence number.
  std::int64_t matched = 0;
  /// The index of its latest operation.
  std::int64_t latest = 0;
  /// Since when this rank has been waiting for a member, or zero.
  Clock::time_point waiting_since{};
};

/// A copy of the recorder, as it was at one moment.
struct Snapshot {
  std::vector<SetLog> sets;
  /// In the order of their submission.
  std::vector<Entry> operations;
  Stats stats;
  int blocked_threads = 0;
};

/// The flight recorder: the operations that are open, the last to have finished, and the counters.
///
/// An operation is only linked to a list while it is open, and copied when it ends. So one that is
/// stuck stays on record however many others pass it. Any thread may use the recorder.
class Recorder {
 public:
  static constexpr std::int64_t kKept = 2000;

  std::shared_ptr<SetLog> add_set(const ChannelKey& key);

  void open(Operation& operation, SetLog& set, Clock::time_point now);
  void announce(SetLog& set, Clock::time_point now);
  /// Ends a round. `waits_on` says that announcements of this rank are still unmatched.
  void match(SetLog& set, std::span<const Match> ready, bool waits_on, Clock::time_point now);
  void count_transfer(Clock::duration time);
  void close(std::span<Operation* const> operations, Clock::time_point now);
  /// All of the above, for an operation that had a round to itself.
  void record_whole(Operation& operation, SetLog& set, Clock::time_point now);

  void begin_blocking();
  void end_blocking(Clock::duration time);

  Stats stats() const;
  /// With at most that many of the latest to finish, and of the oldest that are open.
  Snapshot snapshot(std::int64_t finished, std::int64_t open) const;
  /// How many operations of the set of all ranks have been matched.
  std::int64_t world_sequence() const;
  /// Whether that many of them are over on this rank.
  bool has_finished(std::int64_t sequence) const;

 private:
  /// It is held for nanoseconds and seldom wanted by two, and costs a third of a mutex.
  class SpinLock {
   public:
    void lock() {
      while (is_held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
    }
    void unlock() { is_held_.store(false, std::memory_order_release); }

   private:
    std::atomic<bool> is_held_ = false;
  };

  void number(Operation& operation, SetLog& set, Clock::time_point now);
  void remember(const Operation& operation, Clock::time_point now);
  Stats totals() const;

  mutable SpinLock lock_;
  Operation* oldest_ = nullptr;
  Operation* newest_ = nullptr;
  std::int64_t submitted_ = 0;
  std::int64_t finished_ = 0;
  int blocked_threads_ = 0;
  Stats stats_;
  std::vector<Entry> ring_ = std::vector<Entry>(kKept);
  /// The world's is the first.
  std::vector<std::shared_ptr<SetLog>> sets_;
};

}  // namespace roundel

#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "base/clock.h"
#include "base/process.h"
#include "roundel/runtime.h"

namespace roundel {

/// Tracks which of the program's threads use the runtime, and which of them have been waiting for a
/// while. A short wait is never recorded. It is thread-safe.
class Waiters {
 public:
  struct Entry {
    /// Only for comparison, since the operation may have been freed.
    const Operation* operation;
    int thread;
    Caller caller;
    /// It is not blocked, but does nothing except poll.
    bool is_polling = false;
  };

  /// One thread's blocking wait.
  class Wait {
   public:
    Wait(Waiters& waiters, const Operation* operation) : waiters_(waiters), operation_(operation) {}
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;
    ~Wait();

    /// Whether `report` has something to do.
    bool is_due();
    /// Call it between sleeps, holding no lock. It runs the program's code, and may throw.
    void report();

   private:
    Waiters& waiters_;
    const Operation* operation_;
    std::optional<Clock::time_point> next_report_;
    std::optional<std::list<Entry>::iterator> entry_;
  };

  /// `describe` is called on a waiting thread once every `interval`.
  Waiters(std::function<Caller()> describe, Seconds interval)
      : describe_(std::move(describe)), interval_(interval) {}

  /// Records that the calling thread submits operations.
  void note_caller() {
    if (last_caller_.load(std::memory_order_relaxed) != this_thread_id()) add_caller();
  }
  /// Records that the calling thread has polled an open operation. It may run the program's code,
  /// and throw.
  void note_poll(const Operation& operation);

  std::vector<Entry> list() const;
  bool has_called(int thread) const;

 private:
  /// A thread's polls since it was last described.
  struct Poller {
    Clock::time_point first;
    Clock::time_point last;
    Seconds cpu_time_at_first{};
    int polls = 0;
    std::optional<Entry> entry{};
  };

  void add_caller();
  Entry describe(const Operation* operation) const;

  std::function<Caller()> describe_;
  Seconds interval_;
  std::atomic<int> last_caller_ = 0;
  mutable std::mutex mutex_;
  std::list<Entry> entries_;
  std::map<int, Poller> pollers_;
  std::set<int> callers_;
  std::size_t callers_after_pruning_ = 0;
};

}  // namespace roundel

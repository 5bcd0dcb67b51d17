#pragma once

#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "roundel/runtime.h"

namespace roundel {

/// The program's threads that have been blocked for a while. A short wait never shows here.
class Waiters {
 public:
  struct Entry {
    /// Only to compare with: it may be gone.
    const Operation* operation;
    std::thread::id thread;
    Caller caller;
  };

  /// One thread's wait.
  class Wait {
   public:
    Wait(Waiters& waiters, const Operation* operation) : waiters_(waiters), operation_(operation) {}
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;
    ~Wait();

    /// Call it between naps, holding no lock. It runs the program's code, and may throw.
    void go_on();

   private:
    Waiters& waiters_;
    const Operation* operation_;
    std::optional<Clock::time_point> next_look_;
    std::optional<std::list<Entry>::iterator> entry_;
  };

  /// A thread is described again at every `interval`.
  Waiters(std::function<Caller()> describe, Seconds interval)
      : describe_(std::move(describe)), interval_(interval) {}

  std::vector<Entry> list() const;

 private:
  std::function<Caller()> describe_;
  Seconds interval_;
  mutable std::mutex mutex_;
  std::list<Entry> entries_;
};

}  // namespace roundel

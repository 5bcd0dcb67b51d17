// Buffers timeline events between the thread that records them and the one that sends them.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "runtime/diagnostics/operation_record.h"

namespace roundel {

/// A rank's events that have not been sent to the timeline yet.
struct TraceBatch {
  struct Finished {
    OperationRecord entry;
    PhaseTimes phases;
  };
  struct Step {
    std::int64_t number;
    Clock::time_point from;
    Clock::time_point to;
  };
  struct Blocked {
    Clock::time_point from;
    Clock::time_point to;
  };

  std::vector<Finished> operations;
  std::vector<Step> steps;
  std::vector<Blocked> blocked;
  std::vector<Clock::time_point> cycles;
  /// When the buffer overflowed, if it did.
  std::optional<Clock::time_point> truncated_at;
};

/// Records raw events for the timeline, so that another thread can format and send them.
class TraceBuffer {
 public:
  bool is_running() const { return is_running_.load(std::memory_order_relaxed); }

  void start(bool marks_cycles) {
    const std::scoped_lock lock(mutex_);
    marks_cycles_ = marks_cycles;
    if (!is_running_) step_began_.reset();
    is_running_ = true;
  }

  /// Drops what has not been taken.
  void stop() {
    is_running_ = false;
    take();
  }

  TraceBatch take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(batch_, {});
  }

  void add_finished(std::span<Operation* const> operations, Clock::time_point now) {
    const std::scoped_lock lock(mutex_);
    for (const Operation* operation : operations) {
      if (!has_room(now)) return;
      TraceBatch::Finished& finished = batch_.operations.emplace_back();
      finished.entry.describe_finished(*operation, now);
      finished.phases = operation->trace.phases;
    }
  }

  void add_blocked(Clock::time_point from, Clock::time_point to) {
    const std::scoped_lock lock(mutex_);
    if (has_room(to)) batch_.blocked.push_back({from, to});
  }

  /// The step that was under way when recording started is left out.
  void end_step(std::int64_t number, Clock::time_point now) {
    const std::scoped_lock lock(mutex_);
    const std::optional<Clock::time_point> began = std::exchange(step_began_, now);
    if (began && has_room(now)) batch_.steps.push_back({number, *began, now});
  }

  void add_cycle(Clock::time_point now) {
    const std::scoped_lock lock(mutex_);
    if (marks_cycles_ && has_room(now)) batch_.cycles.push_back(now);
  }

 private:
  /// About 40 MB. It is reached only if the collector does not keep up.
  static constexpr std::size_t kMostEvents = 1 << 17;

  bool has_room(Clock::time_point now) {
    const std::size_t length = batch_.operations.size() + batch_.steps.size() +
                               batch_.blocked.size() + batch_.cycles.size();
    if (length >= kMostEvents && is_running_.exchange(false)) batch_.truncated_at = now;
    return is_running();
  }

  std::atomic<bool> is_running_ = false;
  std::mutex mutex_;
  bool marks_cycles_ = false;
  std::optional<Clock::time_point> step_began_;
  TraceBatch batch_;
};

}  // namespace roundel

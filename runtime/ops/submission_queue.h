#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "runtime/ops/operation.h"

namespace roundel {

/// Passes operations from the program's threads to a process set's controller.
///
/// There is no fixed cycle time. The queue is due at once if a thread waits for an operation, or if
/// enough operations or bytes are queued. Otherwise it is held briefly, so that a burst of
/// submissions costs one round of negotiation and not hundreds.
class SubmissionQueue {
 public:
  static constexpr Clock::time_point kNever = Clock::time_point::max();
  static constexpr Clock::time_point kNow = Clock::time_point::min();

  enum class Outcome : std::uint8_t { queued, due_sooner, due_later, closed };

  explicit SubmissionQueue(std::chrono::microseconds delay) : delay_(delay) {}

  Outcome push(Operation& operation, bool is_urgent) {
    const std::scoped_lock lock(mutex_);
    if (closed_by_) {
      operation.error = closed_by_;
      return Outcome::closed;
    }
    operations_.push_back(&operation);
    bytes_ += std::min(operation.bytes, kGpuBatchBytes);
    Clock::time_point before = due();
    if (is_urgent || operations_.size() >= kBatchOperations ||
        bytes_ >= (operation.on_gpu() ? kGpuBatchBytes : kCpuBatchBytes)) {
      due_.store(kNow, std::memory_order_relaxed);
    } else if (before == kNever || (before != kNow && operations_.size() % kBurst == 0)) {
      const auto delay = operation.on_gpu() ? kGpuDelayFactor * delay_ : delay_;
      const Clock::time_point renewed = Clock::now() + delay;
      // Moving the alarm takes a system call, so do it only once half the delay has passed. The
      // compare-exchange lets a concurrent flush win.
      if (before == kNever || renewed - before >= delay / 2)
        due_.compare_exchange_strong(before, renewed);
    }
    const Clock::time_point time = due();
    if (time == before) return Outcome::queued;
    return time < before ? Outcome::due_sooner : Outcome::due_later;
  }

  /// Makes whatever is queued due now. Returns whether that changed the due time.
  bool flush() {
    Clock::time_point seen = due();
    return seen != kNever && seen != kNow && due_.compare_exchange_strong(seen, kNow);
  }

  Clock::time_point due() const { return due_.load(); }
  bool is_due() const {
    const Clock::time_point time = due();
    return time == kNow || (time != kNever && time <= Clock::now());
  }

  void take(std::vector<Operation*>& into) {
    if (due() == kNever) return;
    const std::scoped_lock lock(mutex_);
    into.insert(into.end(), operations_.begin(), operations_.end());
    operations_.clear();
    bytes_ = 0;
    due_.store(kNever, std::memory_order_relaxed);
  }

  void peek(std::vector<Operation*>& into) {
    const std::scoped_lock lock(mutex_);
    into.insert(into.end(), operations_.begin(), operations_.end());
  }

  /// Operations that are pushed later fail with `error`.
  void close(const Error& error) {
    const std::scoped_lock lock(mutex_);
    if (!closed_by_) closed_by_ = error;
  }

 private:
  /// From these sizes on, a collective's fixed costs no longer matter.
  static constexpr std::int64_t kCpuBatchBytes = 4 << 20;
  static constexpr std::int64_t kGpuBatchBytes = 32 << 20;
  /// A larger batch would no longer be in the cache by the time it is negotiated.
  static constexpr std::size_t kBatchOperations = 1024;
  /// The delay restarts after this many operations, since more are likely to follow.
  static constexpr std::size_t kBurst = 64;
  /// The host runs ahead of a GPU, so a longer delay costs little, while each launch is expensive.
  static constexpr int kGpuDelayFactor = 5;

  std::chrono::microseconds delay_;
  std::mutex mutex_;
  std::vector<Operation*> operations_;
  std::int64_t bytes_ = 0;
  std::optional<Error> closed_by_;
  std::atomic<Clock::time_point> due_ = kNever;
};

}  // namespace roundel

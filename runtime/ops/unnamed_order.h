#pragma once

#include <array>
#include <atomic>

#include "base/process.h"
#include "runtime/ops/operation.h"

namespace roundel {

/// Detects threads that race to submit unnamed operations. Those match by their order, within a
/// process set or between a sender and its receiver, so a race can pair the wrong tensors. Either
/// of two patterns counts as a race:
///
/// - A thread submits while another is inside a blocking call, whose progress it cannot know.
/// - Threads keep alternating, and each submits before the earlier operations have ended.
///
/// A thread that merely hands its work over to another shows neither.
class UnnamedOrder {
 public:
  /// A scope in which the calling thread counts as blocked on the operation.
  class BlockingCall {
   public:
    BlockingCall(UnnamedOrder& order, const Operation& operation, bool is_blocking) {
      if (!is_blocking || !operation.is_matched_by_order) return;
      blocked_ = &order.sequence_of(operation).blocked;
      blocked_->store(mark_of(operation), std::memory_order_relaxed);
    }
    BlockingCall(const BlockingCall&) = delete;
    BlockingCall& operator=(const BlockingCall&) = delete;
    ~BlockingCall() {
      if (blocked_ != nullptr) blocked_->store(0, std::memory_order_relaxed);
    }

   private:
    std::atomic<std::uint64_t>* blocked_ = nullptr;
  };

  /// Call it before submitting the operation. Returns whether this thread races with another.
  bool is_racing(const Operation& operation) {
    constexpr int kMostSwitches = 4;
    Sequence& sequence = sequence_of(operation);
    const std::uint64_t own = mark_of(operation);
    const auto is_another_threads = [own](std::uint64_t mark) {
      return mark != 0 && mark != own && mark >> 32 == own >> 32;
    };
    if (is_another_threads(sequence.blocked.load(std::memory_order_relaxed))) return true;
    // A program that uses completion hooks submits from whichever thread runs them, which is no
    // race.
    if (operation.request.hooks.completed) return false;
    const std::uint64_t last = sequence.last.load(std::memory_order_relaxed);
    sequence.last.store(own, std::memory_order_relaxed);
    if (sequence.open.load(std::memory_order_relaxed) == 0 || last >> 32 != own >> 32) {
      sequence.switches.store(0, std::memory_order_relaxed);
      return false;
    }
    return is_another_threads(last) && ++sequence.switches >= kMostSwitches;
  }

  /// Counts the operation as open until its `leave_sequence`.
  void note_queued(Operation& operation) {
    operation.open_in_sequence = &sequence_of(operation).open;
    ++*operation.open_in_sequence;
  }

 private:
  /// The state of one order. `blocked` and `last` hold values of `mark_of`, or 0.
  struct Sequence {
    std::atomic<std::uint64_t> blocked;
    std::atomic<std::uint64_t> last;
    std::atomic<int> open;
    /// How often the submitting thread has changed since `open` was last 0.
    std::atomic<int> switches;
  };

  static std::uint32_t sequence_id(const Operation& operation) {
    const Request& request = operation.request;
    if (request.collective == Collective::send) return ~(2U * request.root);
    if (request.collective == Collective::receive) return ~((2U * request.root) + 1);
    return request.process_set;
  }
  /// The sequence's id in the upper half, and the calling thread's in the lower.
  static std::uint64_t mark_of(const Operation& operation) {
    return (std::uint64_t{sequence_id(operation)} << 32) | static_cast<unsigned>(this_thread_id());
  }
  // Sequences that share a slot overwrite each other's marks. At worst, a race goes undetected.
  Sequence& sequence_of(const Operation& operation) {
    return sequences_[sequence_id(operation) % sequences_.size()];
  }

  std::array<Sequence, 256> sequences_{};
};

}  // namespace roundel

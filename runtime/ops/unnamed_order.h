#pragma once

#include <array>
#include <atomic>

#include "base/process.h"
#include "runtime/ops/operation.h"

namespace roundel {

/// Unnamed operations match by their order, within a process set or between two ranks. This notices
/// threads that leave that order to chance. There are two signs:
///
/// - One submits while another is inside a blocking call. It cannot know how far that call has got.
/// - They keep submitting in turn, each time before the operations so far are over.
///
/// A thread that merely hands its work on to another shows neither.
class UnnamedOrder {
 public:
  /// While it lives, the calling thread is inside a blocking call for the operation.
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

  /// The calling thread is about to submit the operation. Returns whether it races another.
  bool is_racing(const Operation& operation) {
    constexpr int kMostSwitches = 4;
    Sequence& sequence = sequence_of(operation);
    const std::uint64_t own = mark_of(operation);
    const auto is_another_threads = [own](std::uint64_t mark) {
      return mark != 0 && mark != own && mark >> 32 == own >> 32;
    };
    if (is_another_threads(sequence.blocked.load(std::memory_order_relaxed))) return true;
    // A program that goes by hooks chains its operations on whichever thread runs those.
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
  /// `blocked` and `last` hold marks, or 0.
  struct Sequence {
    std::atomic<std::uint64_t> blocked;
    std::atomic<std::uint64_t> last;
    std::atomic<int> open;
    /// From one thread to another, since nothing was open.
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
  // Sequences that share a slot overwrite each other's marks, which only lets a race go unseen.
  Sequence& sequence_of(const Operation& operation) {
    return sequences_[sequence_id(operation) % sequences_.size()];
  }

  std::array<Sequence, 256> sequences_{};
};

}  // namespace roundel

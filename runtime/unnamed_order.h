#pragma once

#include <array>
#include <atomic>

#include "base/process.h"
#include "runtime/operation.h"

namespace roundel {

/// Unnamed operations match by their order. That order is chance if one thread submits while
/// another is blocked on its own, in the same process set or between the same two ranks. Threads
/// that take turns, or hand their work on, never do that.
class UnnamedOrder {
 public:
  /// While it lives, the calling thread waits for the operation.
  class Wait {
   public:
    Wait(UnnamedOrder& order, const Operation& operation) {
      if (operation.unnamed_by != this_thread_id()) return;
      slot_ = &order.slot_of(operation);
      slot_->store(mark_of(operation), std::memory_order_relaxed);
    }
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;
    ~Wait() {
      if (slot_ != nullptr) slot_->store(0, std::memory_order_relaxed);
    }

   private:
    std::atomic<std::uint64_t>* slot_ = nullptr;
  };

  /// Whether the calling thread would race another by submitting the operation.
  bool would_race(const Operation& operation) {
    const std::uint64_t waiter = slot_of(operation).load(std::memory_order_relaxed);
    return waiter >> 32 == sequence_of(operation) && waiter != 0 && waiter != mark_of(operation);
  }

 private:
  /// Tells apart the sequences of operations that are matched independently.
  static std::uint32_t sequence_of(const Operation& operation) {
    const Request& request = operation.request;
    if (request.collective == Collective::send) return ~(2U * request.root);
    if (request.collective == Collective::receive) return ~((2U * request.root) + 1);
    return request.process_set;
  }
  static std::uint64_t mark_of(const Operation& operation) {
    return (std::uint64_t{sequence_of(operation)} << 32) |
           static_cast<unsigned>(operation.unnamed_by);
  }
  // Sequences that share a slot may overwrite each other, which only lets a race go unseen.
  std::atomic<std::uint64_t>& slot_of(const Operation& operation) {
    return waiters_[sequence_of(operation) % waiters_.size()];
  }

  std::array<std::atomic<std::uint64_t>, 64> waiters_{};
};

}  // namespace roundel

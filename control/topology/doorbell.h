#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

namespace roundel {

/// A futex in shared memory, on which a rank's threads sleep until any process on the machine wakes
/// them.
///
/// A waiter calls `arm`, checks its condition once more, and calls `sleep`. A notifier publishes
/// its data and calls `ring`. Both sides are sequentially consistent, so no wake-up is lost. While
/// no thread is armed, `ring` costs one load.
class alignas(64) Doorbell {
 public:
  std::uint32_t arm() { return word_.fetch_or(kArmed) | kArmed; }

  void sleep(std::uint32_t ticket, std::chrono::nanoseconds limit) {
    const timespec timeout{limit.count() / std::nano::den, limit.count() % std::nano::den};
    syscall(SYS_futex, &word_, FUTEX_WAIT, ticket, &timeout);
  }

  /// Call this between publishing and `ring`, unless the store was sequentially consistent.
  static void fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }

  void ring() {
    std::uint32_t seen = word_.load();
    // Adding one clears the armed bit and invalidates every ticket.
    if ((seen & kArmed) != 0 && word_.compare_exchange_strong(seen, seen + 1)) {
      syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX);
    }
  }

 private:
  static constexpr std::uint32_t kArmed = 1;
  std::atomic<std::uint32_t> word_;
};

}  // namespace roundel

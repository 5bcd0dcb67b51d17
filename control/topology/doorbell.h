#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

namespace roundel {

/// Lets a rank's threads sleep until any process of the machine has news for them.
///
/// A sleeper arms, looks for news once more, then sleeps. A ringer publishes its news, then rings.
/// Both sides are sequentially consistent, so at least one sees the other. While nobody is armed,
/// ringing is one load.
class alignas(64) Doorbell {
 public:
  std::uint32_t arm() { return word_.fetch_or(kArmed) | kArmed; }

  void sleep(std::uint32_t ticket, std::chrono::nanoseconds longest) {
    const timespec timeout{longest.count() / std::nano::den, longest.count() % std::nano::den};
    syscall(SYS_futex, &word_, FUTEX_WAIT, ticket, &timeout);
  }

  /// Goes between the news and `ring`, unless that was a sequentially consistent store.
  static void fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }

  void ring() {
    std::uint32_t seen = word_.load();
    // Adding one disarms the bell and voids every ticket.
    if ((seen & kArmed) != 0 && word_.compare_exchange_strong(seen, seen + 1)) {
      syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX);
    }
  }

 private:
  static constexpr std::uint32_t kArmed = 1;
  std::atomic<std::uint32_t> word_;
};

}  // namespace roundel

#pragma once

#include <chrono>
#include <functional>

namespace roundel {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline Clock::time_point after(Seconds delay) {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(delay);
}

/// How long a blocked thread goes without looking for interrupts and dead peers.
inline constexpr std::chrono::milliseconds kLongestSleep{100};

/// The limits of a wait during start-up.
struct Deadline {
  Clock::time_point time;
  std::function<void()> check_interrupt;

  /// Call it between short waits.
  bool has_passed() const {
    if (check_interrupt) check_interrupt();
    return Clock::now() >= time;
  }
};

}  // namespace roundel

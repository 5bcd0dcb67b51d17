// The monotonic clock, and the deadlines of waits during start-up.
#pragma once

#include <chrono>
#include <functional>

namespace roundel {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline Clock::time_point after(Seconds delay) {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(delay);
}

/// The longest that a blocked thread sleeps before it checks for interrupts and dead peers.
inline constexpr std::chrono::milliseconds kMaxSleep{100};

/// A time limit on a wait during start-up, and a callback that may interrupt the wait by throwing.
struct Deadline {
  Clock::time_point time;
  std::function<void()> check_interrupt;

  /// Also runs `check_interrupt`, so call it between short waits.
  bool has_passed() const {
    if (check_interrupt) check_interrupt();
    return Clock::now() >= time;
  }
};

}  // namespace roundel

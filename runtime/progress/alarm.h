#pragma once

#include <sys/timerfd.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/clock.h"
#include "base/errors.h"
#include "base/process.h"

namespace roundel {

/// Wakes one sleeping thread. Unlike a timeout, it can be set and moved while that thread sleeps.
///
/// Setting a timer takes some ten microseconds on a virtual machine, which is more than a small
/// collective does. So the alarm is never cancelled, and while it keeps being dismissed before its
/// time, it may ring ever later: one setting then serves hundreds of requests.
///
/// All but `sleep` need the caller's lock.
class Alarm {
 public:
  static constexpr Clock::time_point kNever = Clock::time_point::max();

  /// Each of these two replaces the earlier request.
  void ring_at(Clock::time_point time) {
    wanted_ = time;
    if (set_for_ < time || set_for_ > time + leeway_) set(time + leeway_);
  }
  void ring_now() { set(Clock::time_point(std::chrono::nanoseconds(1))); }
  Clock::time_point wanted() const { return wanted_; }

  /// Another thread does what the sleeper was wanted for. It may ring all the same.
  void dismiss() {
    if (wanted_ == kNever) return;
    const bool is_early = Clock::now() < std::exchange(wanted_, kNever);
    leeway_ = is_early ? std::min((2 * leeway_) + kLeastLeeway, kMostLeeway) : Clock::duration{};
  }
  /// The sleeper is awake.
  void note_heard() {
    if (std::exchange(wanted_, kNever) != kNever) leeway_ = {};
    set_for_ = kNever;
  }

  /// It may return early.
  void sleep() {
    std::uint64_t rings = 0;
    [[maybe_unused]] const ssize_t size = read(timer_.get(), &rings, sizeof rings);
  }

 private:
  static constexpr Clock::duration kLeastLeeway = std::chrono::microseconds(20);
  static constexpr Clock::duration kMostLeeway = std::chrono::milliseconds(1);

  void set(Clock::time_point time) {
    set_for_ = time;
    const std::int64_t nanoseconds = std::chrono::nanoseconds(time.time_since_epoch()).count();
    const itimerspec once{.it_interval = {},
                          .it_value = {nanoseconds / std::nano::den, nanoseconds % std::nano::den}};
    timerfd_settime(timer_.get(), TFD_TIMER_ABSTIME, &once, nullptr);
  }

  Clock::time_point wanted_ = kNever;
  Clock::time_point set_for_ = kNever;
  Clock::duration leeway_{};
  Descriptor timer_{check_system(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "create a timer")};
};

}  // namespace roundel

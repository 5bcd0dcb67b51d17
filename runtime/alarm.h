#pragma once

#include <sys/timerfd.h>

#include <cstdint>

#include "base/clock.h"
#include "base/errors.h"
#include "base/process.h"

namespace roundel {

/// Wakes one sleeping thread. Unlike a timeout, it can be set and moved while that thread sleeps.
class Alarm {
 public:
  /// Each of these three replaces the earlier setting, even one that has rung unheard.
  void ring_at(Clock::time_point time) { set(time.time_since_epoch()); }
  void ring_now() { set(std::chrono::nanoseconds(1)); }
  void cancel() { set({}); }

  /// It may return early.
  void sleep() {
    std::uint64_t rings = 0;
    [[maybe_unused]] const ssize_t size = read(timer_.get(), &rings, sizeof rings);
  }

 private:
  void set(std::chrono::nanoseconds time) {
    const itimerspec once{
        .it_interval = {},
        .it_value = {time.count() / std::nano::den, time.count() % std::nano::den}};
    timerfd_settime(timer_.get(), TFD_TIMER_ABSTIME, &once, nullptr);
  }

  Descriptor timer_{check_system(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "create a timer")};
};

}  // namespace roundel

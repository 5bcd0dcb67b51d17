#pragma once

#include <algorithm>

#include "base/clock.h"

namespace roundel {

/// Estimates how far another rank's clock is ahead of this one's.
///
/// A clock reading that the other rank took between a request and its reply bounds the offset from
/// both sides. The tightest bounds are kept, and are widened at the rate at which two clocks may
/// drift apart.
class ClockOffset {
 public:
  void add(Clock::time_point asked, Clock::time_point reading, Clock::time_point answered) {
    const Clock::duration drift = (answered - updated_) / kTimePerDrift;
    const Clock::duration least = std::max(least_ - drift, reading - answered);
    const Clock::duration most = std::min(most_ + drift, reading - asked);
    // The bounds cross if a clock has jumped, as when a host was suspended.
    const bool starts_over = updated_ == Clock::time_point() || least > most;
    least_ = starts_over ? reading - answered : least;
    most_ = starts_over ? reading - asked : most;
    updated_ = answered;
  }

  /// Exactly zero for ranks that read the same clock.
  Clock::duration get() const {
    constexpr Clock::duration kZero{};
    return least_ <= kZero && kZero <= most_ ? kZero : least_ + ((most_ - least_) / 2);
  }

 private:
  /// 100 parts in a million.
  static constexpr int kTimePerDrift = 10'000;

  Clock::duration least_{};
  Clock::duration most_{};
  Clock::time_point updated_;
};

}  // namespace roundel

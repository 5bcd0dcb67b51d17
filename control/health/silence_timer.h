#pragma once

#include <algorithm>

#include "base/clock.h"

namespace roundel {

/// Measures how long a peer has sent no heartbeat. It counts this rank's own heartbeat intervals
/// instead of reading the clock, so suspending a whole job does not cause a timeout.
class SilenceTimer {
 public:
  /// A `timeout` of 0 never expires.
  explicit SilenceTimer(Seconds timeout) : timeout_(timeout) {}

  Seconds interval() const {
    return timeout_ > Seconds(0) ? std::min(kMaxInterval, timeout_ / 8) : kMaxInterval;
  }
  void tick() { length_ += interval(); }
  void reset() { length_ = {}; }
  bool has_expired() const { return timeout_ > Seconds(0) && length_ >= timeout_; }

 private:
  static constexpr Seconds kMaxInterval{1};

  Seconds timeout_;
  Seconds length_{0};
};

}  // namespace roundel

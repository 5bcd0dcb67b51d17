#pragma once

#include <algorithm>

#include "base/clock.h"

namespace roundel {

/// How long a peer has been silent. It counts this rank's own beats and not the clock, so that the
/// time for which a whole job is suspended does not count.
class Silence {
 public:
  /// A `timeout` of 0 is for ever.
  explicit Silence(Seconds timeout) : timeout_(timeout) {}

  Seconds beat() const {
    return timeout_ > Seconds(0) ? std::min(kLongestBeat, timeout_ / 8) : kLongestBeat;
  }
  void count_beat() { length_ += beat(); }
  void end() { length_ = {}; }
  bool is_too_long() const { return timeout_ > Seconds(0) && length_ >= timeout_; }

 private:
  static constexpr Seconds kLongestBeat{1};

  Seconds timeout_;
  Seconds length_{0};
};

}  // namespace roundel

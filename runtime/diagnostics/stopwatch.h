#pragma once

#include "base/clock.h"

namespace roundel {

/// Measures the time that intervals cover. Where they overlap, the time counts once.
class Stopwatch {
 public:
  void start(Clock::time_point now) {
    if (running_++ == 0) since_ = now;
  }
  void stop(Clock::time_point now) {
    if (--running_ == 0) total_ += now - since_;
  }
  Seconds read(Clock::time_point now) const {
    return running_ > 0 ? total_ + (now - since_) : total_;
  }

 private:
  int running_ = 0;
  Clock::time_point since_;
  Clock::duration total_{};
};

}  // namespace roundel

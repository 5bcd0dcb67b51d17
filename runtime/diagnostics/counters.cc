#include "runtime/diagnostics/counters.h"

#include <algorithm>

namespace roundel {

Rates Rates::between(const Counters& earlier, const Counters& later) {
  const auto per_second = [](auto rise, double seconds) {
    return seconds > 0 ? static_cast<double>(rise) / seconds : 0;
  };
  const double seconds = later.time - earlier.time;
  // Timing whole steps keeps the rate steady even if only a few of them fit between the readings.
  const double seconds_of_steps = later.last_step_time - earlier.last_step_time;
  const double waiting = per_second(later.peer_wait_seconds - earlier.peer_wait_seconds, seconds);
  return {per_second(later.steps - earlier.steps, seconds_of_steps),
          per_second(later.operations - earlier.operations, seconds),
          per_second(later.bytes - earlier.bytes, seconds), std::clamp(waiting, 0.0, 1.0)};
}

}  // namespace roundel

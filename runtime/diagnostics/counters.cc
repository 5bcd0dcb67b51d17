#include "runtime/diagnostics/counters.h"

#include <algorithm>

namespace roundel {

namespace {

double per_second(auto rise, double seconds) {
  return seconds > 0 ? static_cast<double>(rise) / seconds : 0;
}

// Timing whole steps keeps the rate steady even if only a few of them fit between the readings.
double step_rate(const Counters& earlier, const Counters& later) {
  const double current_step = later.time - later.last_step_time;
  const std::int64_t steps = later.steps - earlier.steps;
  if (steps == 0) {
    // Either a step takes longer than the readings are apart, or the rank has stopped.
    const bool has_stopped = current_step >= 2 * later.last_step_seconds;
    return has_stopped ? 0 : per_second(1, std::max(later.last_step_seconds, current_step));
  }
  const double seconds = later.last_step_time - earlier.last_step_time;
  const double overdue = std::max(0.0, current_step - (seconds / static_cast<double>(steps)));
  return per_second(steps, seconds + overdue);
}

}  // namespace

Rates Rates::between(const Counters& earlier, const Counters& later) {
  const double seconds = later.time - earlier.time;
  const double waiting = per_second(later.peer_wait_seconds - earlier.peer_wait_seconds, seconds);
  return {step_rate(earlier, later), per_second(later.operations - earlier.operations, seconds),
          per_second(later.bytes - earlier.bytes, seconds), std::clamp(waiting, 0.0, 1.0)};
}

}  // namespace roundel

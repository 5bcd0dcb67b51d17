#pragma once

#include "runtime/diagnostics/counter_collector.h"

namespace roundel {

/// Serves `roundel top` and `roundel metrics`: sends the client each rank's counters as JSON.
Task<> serve_counters(MessageSocket& client, CounterCollector& collector);

}  // namespace roundel

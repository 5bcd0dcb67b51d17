// Detects a deadlock from the wait states that the ranks have published.
#pragma once

#include <vector>

#include "runtime/watchdog/wait_state.h"

namespace roundel {

/// Returns the ranks that are deadlocked with `rank`, including it, in ascending order. Empty if
/// there is no deadlock.
///
/// It uses no timeout. Wait states are sampled at different moments, and a message may be delayed
/// for any time, but the answer is still sound: the first of these ranks to stop waiting would need
/// a round to complete, and for that another of them would have had to submit something first. The
/// exception is a rank with `other_threads`, which the caller must check.
std::vector<int> find_deadlock(int rank, const WaitStates& wait_states);

}  // namespace roundel

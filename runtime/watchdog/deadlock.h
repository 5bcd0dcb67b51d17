#pragma once

#include <vector>

#include "runtime/watchdog/wait_state.h"

namespace roundel {

/// The ranks with which `rank` is deadlocked, itself included, in ascending order. Or none.
///
/// It does not go by time. Standings are taken at different moments and a message may be under way
/// for any time, yet the answer is sound: of these ranks, the first to stop waiting would need a
/// round to end, for which another would have had to submit something first. That is, unless one
/// has `other_threads`, which is left to the caller.
std::vector<int> find_deadlock(int rank, const WaitStates& wait_states);

}  // namespace roundel

// What the watchdog says.
#pragma once

#include <span>
#include <string>

#include "base/clock.h"
#include "control/topology/topology.h"
#include "runtime/ops/operation.h"
#include "runtime/watchdog/wait_state.h"

namespace roundel {

/// The same on every member that submits it.
std::string label_in_controller(const Operation& operation, const ChannelKey& controller, int rank);

/// A line for each of those ranks on what it waits for. Ranks that are alike share one.
std::string list_waits(const Topology& topology, std::span<const int> ranks,
                       const WaitStates& wait_states);
/// The members that have not submitted the oldest operation of a stance.
std::vector<int> find_missing(const Stance& stance, const WaitStates& wait_states);

std::string explain_stuck_transfer(const Stance& stance, Seconds time);

/// Says that the oldest operation of a stance has waited that long, and for whom.
std::string explain_stall(const Topology& topology, const Stance& stance, Seconds waited,
                          const WaitStates& wait_states);
/// Such as "ranks 0-3, 7", or for a few, each with its host and process.
std::string name_ranks(const Topology& topology, std::span<const int> ranks);

}  // namespace roundel

// Formats the watchdog's warnings and errors.
#pragma once

#include <span>
#include <string>

#include "base/clock.h"
#include "control/topology/topology.h"
#include "runtime/ops/operation.h"
#include "runtime/watchdog/wait_state.h"

namespace roundel {

/// An operation's label, which is the same on every member that submits it.
std::string label_in_controller(const Operation& operation, const ChannelKey& controller, int rank);

/// One line for each of those ranks, which says what it waits for. Ranks with the same text share a
/// line.
std::string list_waits(const Topology& topology, std::span<const int> ranks,
                       const WaitStates& wait_states);
/// The members that have not submitted the controller's oldest open operation.
std::vector<int> find_missing(const ControllerState& state, const WaitStates& wait_states);

std::string explain_stuck_transfer(const ControllerState& state, Seconds time);

/// Says how long the controller's oldest operations have waited, and for which ranks.
std::string explain_stall(const Topology& topology, const ControllerState& state, Seconds waited,
                          const WaitStates& wait_states);
/// Such as "ranks 0-3, 7", or for a few, each with its host and process.
std::string name_ranks(const Topology& topology, std::span<const int> ranks);

}  // namespace roundel

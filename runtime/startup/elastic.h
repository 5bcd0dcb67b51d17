// Starts a rank of an elastic job, whose rank and rendezvous come from the launcher.
#pragma once

#include <functional>
#include <memory>

#include "base/clock.h"
#include "base/settings/settings.h"
#include "roundel/runtime.h"

namespace roundel {

/// Runs the rendezvous that the settings describe, and builds this rank's coordinator.
using StartCoordinator =
    std::function<std::shared_ptr<Coordinator>(const Config&, Settings, const Deadline&)>;

/// Asks the launcher for a rank in the next generation, and retries until a generation starts with
/// this worker in it.
std::shared_ptr<Coordinator> join_next_generation(const Config& config, const Settings& settings,
                                                  const StartCoordinator& start_coordinator);

}  // namespace roundel

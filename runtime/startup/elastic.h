#pragma once

#include <functional>
#include <memory>

#include "base/clock.h"
#include "base/settings/settings.h"
#include "roundel/runtime.h"

namespace roundel {

/// Meets the other ranks that the settings lead to, and assembles this one.
using Convene =
    std::function<std::shared_ptr<Coordinator>(const Config&, Settings, const Deadline&)>;

/// Asks the launcher of an elastic job for seats, until a generation has started with this worker.
std::shared_ptr<Coordinator> join_next_generation(const Config& config, const Settings& settings,
                                                  const Convene& meet);

}  // namespace roundel

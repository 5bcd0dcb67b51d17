// Chooses the rendezvous from the environment that the launcher has set.
#pragma once

#include <memory>

#include "base/clock.h"
#include "base/settings/settings.h"
#include "control/bootstrap/bootstrap.h"
#include "roundel/runtime.h"

namespace roundel {

/// Detects which launcher started this process, if any, and runs the matching rendezvous.
std::unique_ptr<Bootstrap> detect_launch(const Config& config, const Settings& settings,
                                         const Deadline& deadline);

}  // namespace roundel

#pragma once

#include <memory>

#include "base/clock.h"
#include "base/settings/settings.h"
#include "control/bootstrap/bootstrap.h"
#include "roundel/runtime.h"

namespace roundel {

/// Works out how this process was started, and meets the other ranks that way.
std::unique_ptr<Bootstrap> detect_launch(const Config& config, const Settings& settings,
                                         const Deadline& deadline);

}  // namespace roundel

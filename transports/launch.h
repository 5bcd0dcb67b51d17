#pragma once

#include <memory>

#include "base/clock.h"
#include "base/settings.h"
#include "roundel/runtime.h"
#include "transports/bootstrap.h"

namespace roundel {

/// Works out how this process was started, and meets the other ranks that way.
std::unique_ptr<Bootstrap> detect_launch(const Config& config, const Settings& settings,
                                         const Patience& patience);

}  // namespace roundel

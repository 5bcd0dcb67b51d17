#pragma once

#include <memory>

#include "control/health/status_store.h"
#include "control/topology/shared_segment.h"

namespace roundel {

/// For a job whose ranks are all on this machine.
std::unique_ptr<StatusStore> open_shm_status_store(const SharedSegment& machine);

}  // namespace roundel

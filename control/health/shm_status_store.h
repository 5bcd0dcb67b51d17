#pragma once

#include <memory>

#include "control/health/status_store.h"
#include "control/topology/shared_segment.h"

namespace roundel {

/// A `StatusStore` in shared memory, for a job whose ranks are all on this machine.
std::unique_ptr<StatusStore> open_shm_status_store(const SharedSegment& segment);

}  // namespace roundel

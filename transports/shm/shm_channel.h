#pragma once

#include <memory>

#include "control/topology/shared_segment.h"
#include "transports/channel.h"

namespace roundel {

std::unique_ptr<Channel> open_shm_channel(const SharedSegment& machine, const ChannelKey& key);

}  // namespace roundel

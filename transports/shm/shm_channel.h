#pragma once

#include <memory>

#include "transports/channel.h"
#include "transports/shm/machine.h"

namespace roundel {

std::unique_ptr<Channel> open_shm_channel(const Machine& machine, const ChannelKey& key);

}  // namespace roundel

#pragma once

#include <memory>
#include <vector>

#include "transports/channel.h"
#include "transports/fabric.h"

namespace roundel {

/// Opens a channel over streams, in which every member sends directly to every other. `streams` is
/// indexed by member, with null for this rank.
std::unique_ptr<Channel> open_stream_channel(std::vector<std::unique_ptr<Stream>> streams);

}  // namespace roundel

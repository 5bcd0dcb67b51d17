#pragma once

#include <memory>
#include <vector>

#include "transports/channel.h"
#include "transports/fabric.h"

namespace roundel {

/// A channel in which every member sends to every other. `streams` is by member, with a null for
/// this one.
std::unique_ptr<Channel> open_stream_channel(std::vector<std::unique_ptr<Stream>> streams);

}  // namespace roundel

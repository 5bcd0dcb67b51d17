#pragma once

#include <memory>
#include <optional>
#include <span>

#include "collectives/cuda/gpu.h"
#include "transports/channel.h"

namespace roundel {

/// The same on every member: all have a communicator, or all have the same problem.
struct NcclStart {
  std::shared_ptr<NcclCommunicator> communicator;
  std::optional<Error> problem;
};

/// Every member of the forum calls it, each with the `part` of `key.members` that it is to share
/// a communicator with. The parts must not overlap.
Task<NcclStart> start_nccl(Gpu& gpu, ControlChannel& control_channel, const ChannelKey& key,
                           std::span<const int> part, Seconds timeout);

}  // namespace roundel

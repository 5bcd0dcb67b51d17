// The control channel of a communicator that spans hosts.
#pragma once

#include <memory>

#include "collectives/communicator.h"

namespace roundel {

/// Each leader gathers its host's messages, exchanges them with the other leaders up the tree of
/// hosts, and hands all of them to its host. The data grows with the job, so prefer
/// `merge_messages` unless every member's message is needed.
std::unique_ptr<ControlChannel> open_hierarchical_control_channel(Communicator& comm);

}  // namespace roundel

#pragma once

#include <memory>

#include "collectives/communicator.h"

namespace roundel {

/// A forum on two levels. Each host's first member gathers that host's messages, swaps them with
/// the other leaders up the tree of hosts, and hands all of them out again. Its messages grow
/// with the job, so it is for what differs from member to member; see `merge_messages`.
std::unique_ptr<ControlChannel> open_hierarchical_control_channel(Communicator& comm);

}  // namespace roundel

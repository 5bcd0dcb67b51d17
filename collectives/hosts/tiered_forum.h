#pragma once

#include <memory>

#include "collectives/group.h"

namespace roundel {

/// A forum on two levels. Each host's first member gathers that host's messages, swaps them with
/// the other leaders up the tree of hosts, and hands all of them out again. Its messages grow
/// with the job, so it is for what differs from member to member; see `merge_messages`.
std::unique_ptr<Forum> open_tiered_forum(Group& group);

}  // namespace roundel

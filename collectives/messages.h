#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/task.h"
#include "transports/control_channel.h"

namespace roundel {

class Communicator;

/// Every member's message, of any length, in member order. Short ones take a single step.
Task<std::vector<std::string>> allgather_messages(ControlChannel& control_channel,
                                                  std::string message);

/// Makes one message of two. The result must depend on nothing else.
using Merge = std::function<std::string(std::string_view lower, std::string_view upper)>;
/// All members' messages as one, which is the same on all. They are merged on their way between
/// hosts, so if that keeps them short, the cost grows only with the depth of the tree of hosts.
Task<std::string> merge_messages(Communicator& comm, std::string message, const Merge& merge);

}  // namespace roundel

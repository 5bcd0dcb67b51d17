// Collectives on byte strings of any length, for metadata rather than tensors.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/task.h"
#include "transports/control_channel.h"

namespace roundel {

class Communicator;

/// Returns every member's message, in member order. Short messages take a single step.
Task<std::vector<std::string>> allgather_messages(ControlChannel& control_channel,
                                                  std::string message);

/// Combines two messages. The result must depend only on the arguments.
using Merge = std::function<std::string(std::string_view lower, std::string_view upper)>;
/// An allreduce of messages: every member gets the same merged message. Merging happens at each
/// level of the tree of hosts. So if it keeps messages short, the cost grows with log(hosts).
Task<std::string> merge_messages(Communicator& comm, std::string message, const Merge& merge);

}  // namespace roundel

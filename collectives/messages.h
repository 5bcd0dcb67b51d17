#pragma once

#include <string>
#include <vector>

#include "base/task.h"
#include "transports/forum.h"

namespace roundel {

/// Every member's message, of any length, in member order. Short ones take a single step.
Task<std::vector<std::string>> allgather_messages(Forum& forum, std::string message);

}  // namespace roundel

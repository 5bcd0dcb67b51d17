// Stops a rank's child process from calling `init`. The child inherits the rank's environment, so
// it would pose as that rank. Under MPI that kills it, and leaves the job hanging at exit.
#pragma once

#include "base/settings/settings.h"

namespace roundel {

/// Marks this process, until it ends, as the rank that its environment describes.
void claim_rank(const Settings& settings);

/// Throws `not_running` if an ancestor of this process has claimed that same rank.
void refuse_child_of_rank(const Settings& settings);

}  // namespace roundel

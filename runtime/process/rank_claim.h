// A process that a rank spawns inherits the rank's variables. If it called `init`, it would pose as
// that rank, which kills it under MPI and leaves the job hanging at its exit.
#pragma once

#include "base/settings/settings.h"

namespace roundel {

/// Marks this process, until it ends, as the rank that its environment describes.
void claim_rank(const Settings& settings);

/// Throws `not_running` if an ancestor of this process has claimed that same rank.
void refuse_child_of_rank(const Settings& settings);

}  // namespace roundel

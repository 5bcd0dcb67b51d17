#pragma once

#include "base/log.h"
#include "base/settings/settings.h"
#include "collectives/selector.h"
#include "control/bootstrap/bootstrap.h"

namespace roundel {

/// The first exchange of a job. Opens the log's file and loads the selector's rules, and checks
/// that all ranks could, and that they agree on version, settings and rules. If not, every rank
/// throws the same error. Where only Horovod's variables make them differ, rank 0's value holds.
///
/// It is no `Agreement`, since ranks of different releases must be able to read how it begins.
Selector preflight(Bootstrap& bootstrap, Settings& settings, Log& log);

}  // namespace roundel

// Checks at start-up that all ranks are compatible.
#pragma once

#include "base/log.h"
#include "base/settings/settings.h"
#include "collectives/selector.h"
#include "control/bootstrap/bootstrap.h"

namespace roundel {

/// The first exchange of a job. It opens the log file and loads the selector's rules. It then
/// checks that all ranks succeeded, and that they agree on version, settings and rules. If not,
/// every rank throws the same error. If a setting differs only through Horovod's variables, rank
/// 0's value is used.
///
/// It does not use `Agreement`, because ranks of different releases must be able to parse the start
/// of its message.
Selector preflight(Bootstrap& bootstrap, Settings& settings, Log& log);

}  // namespace roundel

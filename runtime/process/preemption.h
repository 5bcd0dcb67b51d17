#pragma once

namespace roundel {

/// Whether this process has been sent SIGTERM or SIGUSR1 since the first call, which begins to
/// catch them. Handlers that the program sets, before or between calls, still run.
/// A child that is forked later outlasts the signals too, unless its parent sends them.
bool has_been_asked_to_stop();

/// Makes a data loader's worker ignore those signals while its rank lives, unless the rank or the
/// worker's parent sends them. Python calls it by name, in a process that has no runtime.
extern "C" __attribute__((visibility("default"))) void roundel_outlast_preemption(int rank_pid);

}  // namespace roundel

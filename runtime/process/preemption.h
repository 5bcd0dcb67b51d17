// Catches the signals with which a job scheduler announces preemption, for `Runtime::should_stop`.
#pragma once

namespace roundel {

/// Whether this process has received SIGTERM or SIGUSR1 since the first call, which installs the
/// handlers. Handlers that the program sets, before or between calls, still run. A child that is
/// forked later also survives these signals, unless its parent sends them.
bool has_been_asked_to_stop();

/// Makes a data loader's worker ignore those signals while its rank lives, unless the rank or the
/// worker's parent sends them. Python calls it by name, in a process that has no runtime.
extern "C" __attribute__((visibility("default"))) void roundel_outlast_preemption(int rank_pid);

}  // namespace roundel

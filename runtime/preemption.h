#pragma once

namespace roundel {

/// Whether this process has been sent SIGTERM or SIGUSR1 since the first call, which begins to
/// catch them. Handlers that the program sets, before or between calls, still run.
bool has_been_asked_to_stop();

}  // namespace roundel

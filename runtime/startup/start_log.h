#pragma once

#include "runtime/context.h"

namespace roundel {

/// On rank 0, logs the start-up report and what else the level asks for.
void report_start(const Context& context, bool uses_mpi, const TcpNetwork* network);

}  // namespace roundel

#pragma once

#include <memory>

#include "transports/board.h"
#include "transports/shm/machine.h"

namespace roundel {

/// For a job whose ranks are all on this machine.
std::unique_ptr<Board> open_shm_board(const Machine& machine);

}  // namespace roundel

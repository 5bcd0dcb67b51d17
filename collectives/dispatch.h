// From a plan to the algorithm that runs it, for tensors in host memory.
#pragma once

#include <string_view>

#include "base/task.h"
#include "collectives/communicator.h"
#include "collectives/plan.h"

namespace roundel {

Task<> run_on_cpu(Communicator& comm, const Plan& plan);
std::string_view cpu_algorithm_name(const Communicator& comm, const Plan& plan);

/// Whether an allreduce is best served by sending its whole input with its announcement.
bool is_eager_allreduce(const Communicator& comm, std::int64_t bytes, DType scalar, ReduceOp op);
/// The same for any other collective. `is_for_all` says that every member reads all of the input.
bool is_eager_move(const Communicator& comm, std::int64_t bytes, bool is_for_all);

}  // namespace roundel

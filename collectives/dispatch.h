// From a plan to the algorithm that runs it, for tensors in host memory.
#pragma once

#include <string_view>

#include "base/task.h"
#include "collectives/group.h"
#include "collectives/plan.h"

namespace roundel {

Task<> run_on_cpu(Group& group, const Plan& plan);
std::string_view cpu_algorithm_name(const Group& group, const Plan& plan);

/// Whether an allreduce is best served by sending its whole input with its announcement.
bool should_piggyback_allreduce(const Group& group, std::int64_t bytes, DType scalar, ReduceOp op);
/// The same for any other collective. `is_for_all` says that every member reads all of the input.
bool should_piggyback_move(const Group& group, std::int64_t bytes, bool is_for_all);

}  // namespace roundel

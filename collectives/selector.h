// Which algorithm serves which message. The answer is the same on every member.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/settings.h"
#include "collectives/plan.h"

namespace roundel {

/// Neither returns `automatic`.
AllreduceChoice select_allreduce(AllreduceChoice wish, std::int64_t bytes, int ranks);
/// `ranks_per_host` is 0 if the hosts differ in it.
GpuAllreduceChoice select_gpu_allreduce(GpuAllreduceChoice wish, int hosts, int ranks_per_host);

std::string_view host_algorithm_name(const Plan& plan, AllreduceChoice wish, int ranks);
std::string selector_table();

}  // namespace roundel

#pragma once

#include <bitset>
#include <string>

namespace roundel {

/// Hardware threads, by the kernel's numbers.
using CpuSet = std::bitset<4096>;

/// Those that the calling thread may run on.
CpuSet allowed_cpus();

/// Such as "0-3,8".
std::string format_cpus(const CpuSet& cpus);

}  // namespace roundel

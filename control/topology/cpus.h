#pragma once

#include <bitset>
#include <filesystem>
#include <string>

namespace roundel {

/// Hardware threads, by the kernel's numbers.
using CpuSet = std::bitset<4096>;

/// Those that the calling thread may run on.
CpuSet allowed_cpus();

/// How many cores' time this process's cgroups allow it, or infinity.
double cpu_quota(const std::filesystem::path& root = "/");

/// Such as "0-3,8".
std::string format_cpus(const CpuSet& cpus);

}  // namespace roundel

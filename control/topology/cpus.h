// The CPUs and the CPU quota that are available to this process.
#pragma once

#include <bitset>
#include <filesystem>
#include <string>

namespace roundel {

/// A set of hardware threads, indexed by the kernel's CPU numbers.
using CpuSet = std::bitset<4096>;

/// The calling thread's affinity mask.
CpuSet allowed_cpus();

/// The CPU quota of this process's cgroups, in cores, or infinity.
double cpu_quota(const std::filesystem::path& root = "/");

/// Such as "0-3,8".
std::string format_cpus(const CpuSet& cpus);

}  // namespace roundel

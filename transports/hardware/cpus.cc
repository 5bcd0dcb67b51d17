#include "transports/hardware/cpus.h"

#include <fmt/core.h>
#include <sched.h>

#include <array>

namespace roundel {

CpuSet allowed_cpus() {
  CpuSet cpus;
  std::array<cpu_set_t, CpuSet().size() / CPU_SETSIZE> mask{};
  sched_getaffinity(0, sizeof mask, mask.data());
  for (std::size_t cpu = 0; cpu < cpus.size(); ++cpu) {
    cpus[cpu] = CPU_ISSET_S(cpu, sizeof mask, mask.data());
  }
  return cpus;
}

std::string format_cpus(const CpuSet& cpus) {
  std::string text;
  for (std::size_t cpu = 0; cpu < cpus.size(); ++cpu) {
    if (!cpus[cpu]) continue;
    const std::size_t first = cpu;
    while (cpu + 1 < cpus.size() && cpus[cpu + 1]) ++cpu;
    text += fmt::format("{}{}", text.empty() ? "" : ",", first);
    if (cpu > first) text += fmt::format("-{}", cpu);
  }
  return text;
}

}  // namespace roundel

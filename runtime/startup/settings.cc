#include "runtime/startup/settings.h"

#include <algorithm>

#include "collectives/algorithm_table.h"
#include "transports/fabric_table.h"

namespace roundel {

SettingChoices setting_choices() {
  std::vector<std::string> transports;
  for (const FabricType& fabric : fabric_table()) transports.emplace_back(fabric.name);
  std::ranges::sort(transports);
  transports.insert(transports.begin(), "shm");
  return {.transport = transports,
          .allreduce = algorithm_names(Tunable::allreduce),
          .cross_allreduce = algorithm_names(Tunable::cross_allreduce),
          .cross_broadcast = algorithm_names(Tunable::cross_broadcast),
          .gpu_allreduce = algorithm_names(Tunable::gpu_allreduce)};
}

}  // namespace roundel

// Implements the queries of roundel/info.h.
#include "roundel/info.h"

#include "base/errors.h"
#include "base/module.h"
#include "base/settings/environment_check.h"
#include "base/settings/horovod_variables.h"
#include "base/settings/settings.h"
#include "collectives/cuda/compatibility.h"
#include "collectives/kernels/kernels.h"
#include "collectives/tuning.h"
#include "control/topology/interfaces.h"
#include "runtime/startup/settings.h"
#include "transports/mpi/choice.h"
#include "transports/verbs/module.h"

namespace roundel {
namespace {

template <class Describe>
BackendInfo probe(const std::string& name, Describe describe) {
  try {
    return {name, true, true, describe()};
  } catch (const Error& error) {
    return {name, module_is_built(name), false, error.what()};
  }
}

std::string describe_cuda() {
  GpuDriver& driver = load_gpu_driver();
  const GpuVersions versions = driver.versions();
  check_driver(versions);
  const int count = driver.device_count();
  if (count == 0) fail(ErrorCode::device, "no GPU is visible");
  return fmt::format("built with CUDA {} for sm_{} and up; driver for CUDA {}; GPUs: {}",
                     cuda_version_text(versions.runtime), versions.oldest_architecture,
                     cuda_version_text(versions.driver), count);
}

}  // namespace

std::string version() { return ROUNDEL_VERSION; }
std::string cpu_target() { return std::string(kernel_target()); }
std::vector<SettingInfo> describe_settings() { return list_settings(setting_choices()); }

std::vector<HorovodVariableInfo> describe_horovod_variables() {
  std::vector<HorovodVariableInfo> infos;
  for (HorovodReading& reading : read_horovod_variables()) infos.push_back(std::move(reading.info));
  return infos;
}

std::vector<std::string> environment_warnings() {
  std::vector<std::string> warnings;
  for (EnvironmentMessage& message : check_environment()) {
    if (message.level == LogLevel::warning) warnings.push_back(std::move(message.text));
  }
  return warnings;
}

std::vector<BackendInfo> describe_backends() {
  return {{"shm", true, true, "built in"},
          {"tcp", true, true, "built in"},
          probe("mpi", [] { return describe_mpi(MpiFamily::open_mpi); }),
          probe("mpich", [] { return describe_mpi(MpiFamily::mpich); }),
          probe("verbs", [] { return load_verbs_module().describe(); }),
          probe("cuda", describe_cuda)};
}

std::vector<AlgorithmInfo> describe_algorithms(int hosts) {
  std::vector<AlgorithmInfo> infos;
  for (const Algorithm& algorithm : algorithm_table()) {
    const auto tunable = static_cast<std::size_t>(algorithm.tunable);
    if (tunable < kTunableNames.size() && algorithm.tuned_on_hosts.holds(hosts)) {
      infos.push_back(
          {std::string(kTunableNames[tunable]), std::string(algorithm.name), algorithm.max_bytes});
    }
  }
  return infos;
}

std::vector<InterfaceInfo> describe_interfaces() {
  std::vector<InterfaceInfo> infos;
  for (const Interface& one : list_interfaces(Hardware::Devices::without)) {
    if (one.is_up) infos.push_back({one.name, one.address.text(), one.prefix, one.megabits});
  }
  return infos;
}

int interface_preference(const std::string& name, const std::string& address,
                         const std::string& iface) {
  const auto place = iface_priority({name, IpAddress::parse(address).value_or(IpAddress())}, iface);
  return place ? static_cast<int>(*place) : -1;
}

}  // namespace roundel

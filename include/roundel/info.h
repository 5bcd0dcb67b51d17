// Queries about the build, the settings and the machine. None of them needs a running job.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "roundel/export.h"

namespace roundel {

struct SettingInfo {
  std::string name;
  std::string accepts;
  std::string default_value;
  std::string help;
  std::string value;    ///< As the environment gives it, or the default.
  std::string problem;  ///< Why the value is refused, or empty.
};

/// A variable of Horovod's that Roundel accepts.
struct HorovodVariableInfo {
  std::string name;
  std::string setting;  ///< The equivalent Roundel setting, or empty if the variable has no effect.
  std::string meaning;  ///< How its value is converted, or why it has no effect.
  std::string gives;    ///< The setting's value that follows from the environment, or empty.
};

/// An algorithm that a tuning file can choose.
struct AlgorithmInfo {
  std::string collective;  ///< As a tuning file spells it, such as "cross_allreduce".
  std::string name;
  std::int64_t max_bytes = 0;  ///< The largest message that it supports.
};

struct BackendInfo {
  std::string name;
  bool built = false;
  bool available = false;
  std::string detail;  ///< Its version, or why it is not available.
};

/// One address of a network interface that is up.
struct InterfaceInfo {
  std::string name;
  std::string address;
  int prefix = 0;
  int megabits = 0;  ///< 0 if it is not known.
};

ROUNDEL_API std::string version();
/// The instruction set that the reduction kernels use on this machine.
ROUNDEL_API std::string cpu_target();
ROUNDEL_API std::vector<SettingInfo> describe_settings();
ROUNDEL_API std::vector<HorovodVariableInfo> describe_horovod_variables();
/// The warnings that a job would print about variables that are misspelt, or that would not be read
/// as intended.
ROUNDEL_API std::vector<std::string> environment_warnings();
/// Loads each backend's module to see whether it is available, but starts none.
ROUNDEL_API std::vector<BackendInfo> describe_backends();
/// The algorithms worth benchmarking on that many hosts. Those for small messages come first.
ROUNDEL_API std::vector<AlgorithmInfo> describe_algorithms(int hosts);
ROUNDEL_API std::vector<InterfaceInfo> describe_interfaces();
/// An interface's position in the ROUNDEL_IFACE value `iface`, or -1 if that value excludes it.
ROUNDEL_API int interface_preference(const std::string& name, const std::string& address,
                                     const std::string& iface);

}  // namespace roundel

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
  std::string setting;  ///< Its counterpart, or empty if it has nothing to do here.
  std::string meaning;  ///< How its value is converted, or why it has nothing to do.
  std::string gives;    ///< The counterpart's value that the environment's leads to, or empty.
};

/// An algorithm that a tuning file can choose.
struct AlgorithmInfo {
  std::string collective;  ///< As a tuning file spells it, such as "cross_allreduce".
  std::string name;
  std::int64_t most_bytes = 0;  ///< The longest message that it takes.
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
/// What a job would warn of: variables that are misspelt, or not read as they were meant.
ROUNDEL_API std::vector<std::string> environment_warnings();
/// Loads each backend's module to find out, but starts none.
ROUNDEL_API std::vector<BackendInfo> describe_backends();
/// Those that are worth timing on that many hosts. Algorithms for small messages come first.
ROUNDEL_API std::vector<AlgorithmInfo> describe_algorithms(int hosts);
ROUNDEL_API std::vector<InterfaceInfo> describe_interfaces();
/// An interface's place in a value of ROUNDEL_IFACE, or -1 if that rules it out.
ROUNDEL_API int interface_preference(const std::string& name, const std::string& address,
                                     const std::string& iface);

}  // namespace roundel

#pragma once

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

struct BackendInfo {
  std::string name;
  bool built = false;
  bool available = false;
  std::string detail;  ///< Its version, or why it is not available.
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

}  // namespace roundel

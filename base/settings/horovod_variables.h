// Translates Horovod's environment variables into Roundel's settings.
#pragma once

#include <string>
#include <vector>

#include "roundel/info.h"

namespace roundel {

/// One Horovod variable as it was found in the environment.
struct HorovodReading {
  HorovodVariableInfo info;
  std::string given;    ///< Its value in the environment.
  std::string warning;  ///< Set if the value is probably not interpreted as the user meant.
};

/// Accepts any value, as Horovod does. If two variables map to one setting, the first one wins.
std::vector<HorovodReading> read_horovod_variables();

/// Horovod's launcher and build variables. They have no effect, but are not reported as misspelt.
std::vector<std::string> other_horovod_variables();

}  // namespace roundel

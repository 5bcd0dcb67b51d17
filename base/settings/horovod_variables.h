// Horovod's environment variables, and the settings that they stand for.
#pragma once

#include <string>
#include <vector>

#include "roundel/info.h"

namespace roundel {

struct HorovodReading {
  HorovodVariableInfo info;
  std::string given;    ///< Its value in the environment.
  std::string warning;  ///< If that is not read as it was probably meant.
};

/// No value is refused, since Horovod refuses none. Of two that give a setting, the first holds.
std::vector<HorovodReading> read_horovod_variables();

/// Those that are neither for the user to tune nor misspelt: a launcher's, or a build's.
std::vector<std::string> other_horovod_variables();

}  // namespace roundel

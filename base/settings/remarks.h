// Checks the environment for variables that are misspelt or have no effect.
#pragma once

#include <string>
#include <vector>

#include "base/log.h"

namespace roundel {

struct Remark {
  LogLevel level;
  std::string text;
};

/// Returns one log message for each such variable.
std::vector<Remark> remarks_on_environment();

}  // namespace roundel

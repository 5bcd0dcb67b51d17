// Checks the environment for variables that are misspelt or have no effect.
#pragma once

#include <string>
#include <vector>

#include "base/log.h"

namespace roundel {

struct EnvironmentMessage {
  LogLevel level;
  std::string text;
};

/// Returns one log message for each such variable.
std::vector<EnvironmentMessage> check_environment();

}  // namespace roundel

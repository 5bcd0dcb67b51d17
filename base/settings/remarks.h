#pragma once

#include <string>
#include <vector>

#include "base/log.h"

namespace roundel {

struct Remark {
  LogLevel level;
  std::string text;
};

/// One for each variable of this process that does not do what its user may think.
std::vector<Remark> remarks_on_environment();

}  // namespace roundel

#pragma once

#include <cstdint>

namespace roundel {

/// What a rank has done since it started.
struct Stats {
  std::int64_t operations = 0;
};

}  // namespace roundel

// Reads the environment variables that other launchers and libraries set.
#pragma once

#include <charconv>
#include <cstdlib>
#include <optional>
#include <string>

#include "base/errors.h"
#include "base/settings/spelling.h"

namespace roundel {

/// Returns the trimmed value, or an empty string if the variable is not set.
inline std::string env_text(const char* variable) {
  const char* value = std::getenv(variable);
  return trimmed(value != nullptr ? value : "");
}

inline bool env_is_set(const char* variable) { return !env_text(variable).empty(); }

inline std::optional<int> env_number(const char* variable, int highest = 1 << 20) {
  const std::string text = env_text(variable);
  if (text.empty()) return std::nullopt;
  int number = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, number).ptr != end || number < 0 || number > highest) {
    reject("{} is '{}', but it must be an integer from 0 to {}", variable, text, highest);
  }
  return number;
}

}  // namespace roundel

// The one table that defines every setting. The parser, `roundel info`, the launcher's flags and
// the settings reference are all derived from it.
#pragma once

#include <cstdint>
#include <vector>

#include "base/settings/parsers.h"

namespace roundel {

/// A `rank` setting may differ between ranks, and a `job` setting must not. A `secret` is never
/// shown.
enum class Scope : std::uint8_t { rank, job, secret };

struct Setting {
  const char* name;
  const char* default_value;
  parsers::Parser parser;
  Scope scope;
  const char* help;
};

std::vector<Setting> settings_table(const SettingChoices& choices);

}  // namespace roundel

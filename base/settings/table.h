#pragma once

#include <cstdint>
#include <vector>

#include "base/settings/parsers.h"

namespace roundel {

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

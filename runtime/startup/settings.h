// Reads the settings. The names that they accept for fabrics and algorithms come from the tables in
// the layers above base/.
#pragma once

#include "base/settings/settings.h"

namespace roundel {

SettingChoices setting_choices();

inline Settings read_settings(const std::map<std::string, std::string>& overrides = {}) {
  return read_settings(overrides, setting_choices());
}

}  // namespace roundel

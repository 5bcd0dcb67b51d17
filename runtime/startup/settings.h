// Joins the table of settings with those of fabrics and algorithms, whose names it accepts.
#pragma once

#include "base/settings/settings.h"

namespace roundel {

SettingChoices setting_choices();

inline Settings read_settings(const std::map<std::string, std::string>& overrides = {}) {
  return read_settings(overrides, setting_choices());
}

}  // namespace roundel

#include "base/settings/settings.h"

#include <cstdlib>

#include "base/errors.h"
#include "base/settings/horovod_variables.h"
#include "base/settings/table.h"

namespace roundel {
namespace {

/// The value given under the setting's own name, or an empty string.
std::string own_text(const Setting& setting, const std::map<std::string, std::string>& overrides) {
  const auto found = overrides.find(setting.name);
  const char* raw = found != overrides.end() ? found->second.c_str() : std::getenv(setting.name);
  return trimmed(raw != nullptr ? raw : "");
}

std::string inherited_text(const Setting& setting, const std::vector<HorovodReading>& readings) {
  for (const HorovodReading& reading : readings) {
    if (reading.info.setting == setting.name && !reading.info.gives.empty()) {
      return reading.info.gives;
    }
  }
  return setting.default_value;
}

std::string shown(const Setting& setting, const std::string& value) {
  return setting.scope == Scope::secret && !value.empty() ? "(hidden)" : value;
}

std::string invalid_value_message(const Setting& setting, const std::string& value) {
  return fmt::format("{} is '{}', but it must be {}", setting.name, shown(setting, value),
                     setting.parser.accepts);
}

std::string store(const Setting& setting, const std::string& value, Settings& settings) {
  const std::optional<std::string> stored = setting.parser.store(value, settings);
  if (!stored) reject("{}", invalid_value_message(setting, value));
  if (setting.scope == Scope::job) settings.shared[setting.name] = *stored;
  return *stored;
}

}  // namespace

Settings read_settings(const std::map<std::string, std::string>& overrides,
                       const SettingChoices& choices) {
  Settings settings;
  Settings defaults;
  std::map<std::string, std::string> unknown = overrides;
  const std::vector<HorovodReading> readings = read_horovod_variables();
  for (const Setting& setting : settings_table(choices)) {
    const std::string own = own_text(setting, overrides);
    if (!own.empty()) settings.named.insert(setting.name);
    const std::string stored =
        store(setting, own.empty() ? inherited_text(setting, readings) : own, settings);
    if (setting.scope != Scope::secret &&
        stored != store(setting, setting.default_value, defaults)) {
      settings.changed[setting.name] = stored;
    }
    unknown.erase(setting.name);
  }
  if (!unknown.empty()) reject("there is no setting called {}", unknown.begin()->first);
  return settings;
}

void change_setting(Settings& settings, const std::string& name, const std::string& value,
                    const SettingChoices& choices) {
  for (const Setting& setting : settings_table(choices)) {
    if (setting.name == name) settings.changed[name] = store(setting, value, settings);
  }
}

std::vector<SettingInfo> list_settings(const SettingChoices& choices) {
  std::vector<SettingInfo> infos;
  Settings scratch;
  const std::vector<HorovodReading> readings = read_horovod_variables();
  for (const Setting& setting : settings_table(choices)) {
    std::string value = own_text(setting, {});
    if (value.empty()) value = inherited_text(setting, readings);
    infos.push_back(
        {setting.name, setting.parser.accepts, setting.default_value, setting.help,
         shown(setting, value),
         setting.parser.store(value, scratch) ? "" : invalid_value_message(setting, value)});
  }
  return infos;
}

}  // namespace roundel

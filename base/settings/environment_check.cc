#include "base/settings/environment_check.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "base/settings/horovod_variables.h"
#include "base/settings/spelling.h"
#include "base/settings/table.h"

namespace roundel {
namespace {

/// A variable's name in lower case, split at its first underscore.
struct SplitName {
  explicit SplitName(const std::string& name)
      : prefix(lowered(name.substr(0, name.find('_')))),
        rest(lowered(name.substr(std::min(prefix.size() + 1, name.size())))) {}

  bool has_known_prefix() const {
    return std::min(edit_distance(prefix, "roundel"), edit_distance(prefix, "horovod")) <= 1;
  }

  std::string prefix;
  std::string rest;
};

constexpr std::size_t kNoMatch = std::numeric_limits<std::size_t>::max();

/// How far a name is from a known one, or `kNoMatch`. A name matches if it has a few typos, or if
/// it has extra or missing words at the end, such as a unit.
std::size_t name_distance(const SplitName& typed, const SplitName& known) {
  const std::size_t typos = edit_distance(typed.rest, known.rest);
  const bool is_near = typos <= std::max<std::size_t>(1, known.rest.size() / 4) ||
                       typed.rest.starts_with(known.rest + '_') ||
                       known.rest.starts_with(typed.rest + '_');
  if (!is_near) return kNoMatch;
  return (2 * typos) + (edit_distance(typed.prefix, known.prefix) > 1 ? 1 : 0);
}

void check_unknown_variable(const std::string& name, const std::vector<std::string>& known,
                            std::vector<EnvironmentMessage>& messages) {
  const SplitName typed(name);
  if (!typed.has_known_prefix() || std::ranges::find(known, name) != known.end()) return;
  const auto from_typed = [&](const std::string& other) {
    return name_distance(typed, SplitName(other));
  };
  const std::string& nearest = *std::ranges::min_element(known, {}, from_typed);
  if (from_typed(nearest) != kNoMatch) {
    messages.push_back(
        {LogLevel::warning,
         fmt::format("{} is unknown, and ignored; did you mean {}?", name, nearest)});
  } else {  // It may be one of the program's own variables.
    messages.push_back({LogLevel::info, fmt::format("{} is unknown, and ignored", name)});
  }
}

void check_horovod_variable(const HorovodReading& reading,
                            std::vector<EnvironmentMessage>& messages) {
  const HorovodVariableInfo& info = reading.info;
  if (!reading.warning.empty()) messages.push_back({LogLevel::warning, reading.warning});
  const bool is_set_by_launcher = reading.given == "gloo" && std::getenv("HOROVOD_RANK") != nullptr;
  if (info.setting.empty() && !reading.given.empty() && !is_set_by_launcher) {
    messages.push_back(
        {LogLevel::info, fmt::format("{} has no effect here: {}", info.name, info.meaning)});
  }
}

}  // namespace

std::vector<EnvironmentMessage> check_environment() {
  std::vector<EnvironmentMessage> messages;
  std::vector<std::string> known;
  for (const Setting& setting : settings_table({})) known.emplace_back(setting.name);
  for (const HorovodReading& reading : read_horovod_variables()) {
    known.push_back(reading.info.name);
    check_horovod_variable(reading, messages);
  }
  for (std::string& name : other_horovod_variables()) known.push_back(std::move(name));
  for (char* const* entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    check_unknown_variable(std::string(text.substr(0, text.find('='))), known, messages);
  }
  return messages;
}

}  // namespace roundel

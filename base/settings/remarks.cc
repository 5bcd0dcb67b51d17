#include "base/settings/remarks.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "base/settings/horovod_variables.h"
#include "base/settings/spelling.h"
#include "base/settings/table.h"

namespace roundel {
namespace {

/// A variable's name in lower case, cut at its first underscore.
struct SplitName {
  explicit SplitName(const std::string& name)
      : family(lowered(name.substr(0, name.find('_')))),
        rest(lowered(name.substr(std::min(family.size() + 1, name.size())))) {}

  bool is_meant_for_us() const {
    return std::min(edit_distance(family, "roundel"), edit_distance(family, "horovod")) <= 1;
  }

  std::string family;
  std::string rest;
};

constexpr std::size_t kUnlike = std::numeric_limits<std::size_t>::max();

/// A few slips are near, and so are words too many or too few at the end, such as a unit.
std::size_t remoteness(const SplitName& typed, const SplitName& known) {
  const std::size_t slips = edit_distance(typed.rest, known.rest);
  const bool is_near = slips <= std::max<std::size_t>(1, known.rest.size() / 4) ||
                       typed.rest.starts_with(known.rest + '_') ||
                       known.rest.starts_with(typed.rest + '_');
  if (!is_near) return kUnlike;
  return (2 * slips) + (edit_distance(typed.family, known.family) > 1 ? 1 : 0);
}

void remark_on_unknown(const std::string& name, const std::vector<std::string>& known,
                       std::vector<Remark>& remarks) {
  const SplitName typed(name);
  if (!typed.is_meant_for_us() || std::ranges::find(known, name) != known.end()) return;
  const auto from_typed = [&](const std::string& other) {
    return remoteness(typed, SplitName(other));
  };
  const std::string& nearest = *std::ranges::min_element(known, {}, from_typed);
  if (from_typed(nearest) != kUnlike) {
    remarks.push_back({LogLevel::warning,
                       fmt::format("{} is unknown, and ignored; did you mean {}?", name, nearest)});
  } else {  // It may well be the program's own.
    remarks.push_back({LogLevel::info, fmt::format("{} is unknown, and ignored", name)});
  }
}

void remark_on_horovod(const HorovodReading& reading, std::vector<Remark>& remarks) {
  const HorovodVariableInfo& info = reading.info;
  if (!reading.warning.empty()) remarks.push_back({LogLevel::warning, reading.warning});
  const bool is_the_launchers = reading.given == "gloo" && std::getenv("HOROVOD_RANK") != nullptr;
  if (info.setting.empty() && !reading.given.empty() && !is_the_launchers) {
    remarks.push_back(
        {LogLevel::info, fmt::format("{} has no effect here: {}", info.name, info.meaning)});
  }
}

}  // namespace

std::vector<Remark> remarks_on_environment() {
  std::vector<Remark> remarks;
  std::vector<std::string> known;
  for (const Setting& setting : settings_table({})) known.emplace_back(setting.name);
  for (const HorovodReading& reading : read_horovod_variables()) {
    known.push_back(reading.info.name);
    remark_on_horovod(reading, remarks);
  }
  for (std::string& name : other_horovod_variables()) known.push_back(std::move(name));
  for (char* const* entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    remark_on_unknown(std::string(text.substr(0, text.find('='))), known, remarks);
  }
  return remarks;
}

}  // namespace roundel

// Parsers for the types of value that a setting can have.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>

#include "base/settings/settings.h"
#include "base/settings/spelling.h"

namespace roundel::parsers {

/// Parses a setting's text into its field of `Settings`.
struct Parser {
  std::string accepts;
  /// Returns the value in canonical form, or nothing if the text is invalid.
  std::function<std::optional<std::string>(const std::string& text, Settings& settings)> store;
};

Parser integer(std::int64_t Settings::* field, int low, int high);
Parser bytes(std::int64_t Settings::* field, std::int64_t high_gib);
Parser seconds(Seconds Settings::* field, double low);
Parser text(std::string Settings::* field, std::size_t max_bytes);
Parser port_range(PortRange Settings::* field);
/// Accepts "auto", or one of the names.
Parser auto_or(std::string Settings::* field, std::vector<std::string> names);

/// `names` are in the order of the enumeration.
template <class Enum>
Parser choice(Enum Settings::* field, const std::vector<std::string>& names) {
  return {fmt::format("one of {}", fmt::join(names, ", ")),
          [=](const std::string& text, Settings& settings) -> std::optional<std::string> {
            const auto found = std::find(names.begin(), names.end(), lowered(text));
            if (found == names.end()) return std::nullopt;
            settings.*field = static_cast<Enum>(found - names.begin());
            return *found;
          }};
}

}  // namespace roundel::parsers

#include "base/settings/parsers.h"

#include <charconv>
#include <cmath>

namespace roundel {
namespace {

using Units = std::map<std::string, double>;

/// Parses a number followed by one of `units`. Returns nothing if the product is out of range.
std::optional<double> quantity(const std::string& text, const Units& units, double low,
                               double high) {
  double number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const auto unit = units.find(lowered(trimmed(rest)));
  if (error != std::errc{} || unit == units.end()) return std::nullopt;
  number *= unit->second;
  return number >= low && number <= high ? std::optional(number) : std::nullopt;
}

std::optional<std::int64_t> whole_quantity(const std::string& text, const Units& units, double low,
                                           double high) {
  const std::optional<double> value = quantity(text, units, low, high);
  if (!value || *value != std::floor(*value)) return std::nullopt;
  return static_cast<std::int64_t>(*value);
}

}  // namespace

namespace parsers {

Parser integer(std::int64_t Settings::* field, int low, int high) {
  return {fmt::format("an integer from {} to {}", low, high),
          [=](const std::string& text, Settings& settings) {
            const std::optional<std::int64_t> value = whole_quantity(text, {{"", 1}}, low, high);
            settings.*field = value.value_or(0);
            return value ? std::optional(std::to_string(*value)) : std::nullopt;
          }};
}

Parser bytes(std::int64_t Settings::* field, std::int64_t high_gib) {
  return {fmt::format("bytes from 0 to {}G, such as 65536, 64K or 8M", high_gib),
          [=](const std::string& text, Settings& settings) -> std::optional<std::string> {
            const std::optional<std::int64_t> value = parse_bytes(text);
            if (!value || *value > high_gib << 30) return std::nullopt;
            settings.*field = *value;
            return std::to_string(*value);
          }};
}

Parser seconds(Seconds Settings::* field, double low) {
  constexpr double kHigh = 1e6;
  return {fmt::format("seconds from {} to {}", low, static_cast<int>(kHigh)),
          [=](const std::string& text, Settings& settings) {
            const std::optional<double> value = quantity(text, {{"", 1}, {"s", 1}}, low, kHigh);
            settings.*field = Seconds(value.value_or(0));
            return value ? std::optional(fmt::to_string(*value)) : std::nullopt;
          }};
}

Parser text(std::string Settings::* field, std::size_t max_bytes) {
  return {fmt::format("text of up to {} bytes", max_bytes),
          [=](const std::string& value, Settings& settings) {
            settings.*field = value;
            return value.size() <= max_bytes ? std::optional(value) : std::nullopt;
          }};
}

Parser port_range(PortRange Settings::* field) {
  return {
      "a port or a range, such as 20000-20099",
      [=](const std::string& value, Settings& settings) -> std::optional<std::string> {
        const auto port = [](const std::string& part) {
          return static_cast<int>(whole_quantity(trimmed(part), {{"", 1}}, 0, 65535).value_or(-1));
        };
        const std::size_t dash = value.find_first_of("-:");
        const PortRange range{port(value.substr(0, dash)), port(value.substr(dash + 1))};
        if (range.first < 0 || range.last < range.first) return std::nullopt;
        settings.*field = range;
        return fmt::format("{}-{}", range.first, range.last);
      }};
}

Parser auto_or(std::string Settings::* field, std::vector<std::string> names) {
  names.insert(names.begin(), "auto");
  return {fmt::format("one of {}", fmt::join(names, ", ")),
          [=](const std::string& text, Settings& settings) -> std::optional<std::string> {
            if (std::ranges::count(names, lowered(text)) == 0) return std::nullopt;
            return settings.*field = lowered(text);
          }};
}

}  // namespace parsers

std::optional<std::int64_t> parse_bytes(const std::string& text) {
  Units units{{"", 1}, {"b", 1}};
  double scale = 1;
  for (const std::string prefix : {"k", "m", "g"}) {
    scale *= 1024;
    for (const char* ending : {"", "b", "ib"}) units[prefix + ending] = scale;
  }
  return whole_quantity(text, units, 0, 0x1p53);  // A double holds every integer up to 2^53.
}

std::string format_bytes(std::int64_t bytes) {
  for (const auto& [shift, unit] : {std::pair{30, 'G'}, {20, 'M'}, {10, 'K'}}) {
    if (bytes != 0 && bytes % (1 << shift) == 0) return fmt::format("{}{}", bytes >> shift, unit);
  }
  return std::to_string(bytes);
}

}  // namespace roundel

// The selector's rules, and the text that `roundel tune` writes them in:
//
//     roundel-tuning 1
//     # collective  ranks  hosts  up to  algorithm
//     allreduce     3-8    any    8K     one_shot
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace roundel {

/// What a rule chooses an algorithm for.
enum class Tunable : std::uint8_t { allreduce, cross_allreduce, cross_broadcast };

struct TuningRule {
  static constexpr std::int64_t kAny = std::numeric_limits<std::int64_t>::max();

  /// Both ends count.
  struct Range {
    std::int64_t low = 1;
    std::int64_t high = kAny;

    bool holds(std::int64_t value) const { return low <= value && value <= high; }
    bool operator==(const Range&) const = default;
  };

  Tunable collective{};
  Range ranks{};
  Range hosts{};
  std::int64_t most_bytes = kAny;
  /// A value of the collective's `...Choice` in settings.h, but never `automatic`.
  std::uint8_t algorithm = 0;

  bool operator==(const TuningRule&) const = default;
};

/// `source` names the text in errors.
std::vector<TuningRule> parse_tuning(std::string_view text, std::string_view source);
std::vector<TuningRule> read_tuning_file(const std::string& path);

/// The lines that a table starts with.
std::string tuning_header();
/// One line for each rule, in one spelling.
std::string format_rules(std::span<const TuningRule> rules);

}  // namespace roundel

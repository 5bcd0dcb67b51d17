// The selector's rules, and the text that `roundel tune` writes them in:
//
//     roundel-tuning 1
//     # collective  ranks  hosts  up to  algorithm
//     allreduce     3-8    any    8K     one_shot
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "collectives/algorithm_table.h"

namespace roundel {

/// As a tuning file spells them, in the order of `Tunable`. It has no rules for GPUs.
inline constexpr auto kTunableNames =
    std::to_array<std::string_view>({"allreduce", "cross_allreduce", "cross_broadcast"});

/// Selects `algorithm` for the collectives of its tunable that are within these limits.
struct TuningRule {
  CountRange ranks{};
  CountRange hosts{};
  std::int64_t max_bytes = kNoLimit;
  const Algorithm* algorithm = nullptr;

  bool operator==(const TuningRule&) const = default;
};

/// `source` is what error messages call the text.
std::vector<TuningRule> parse_tuning(std::string_view text, std::string_view source);
std::vector<TuningRule> read_tuning_file(const std::string& path);

/// The first lines of a tuning file.
std::string tuning_header();
/// One line for each rule, in canonical form.
std::string format_rules(std::span<const TuningRule> rules);

}  // namespace roundel

// Validates a request on the rank that submits it, and classifies the collectives.
#pragma once

#include <span>

#include "base/dtype.h"
#include "roundel/request.h"

namespace roundel {

inline constexpr std::array<std::string_view, 5> kOnNonFiniteNames{"as configured", "ignore",
                                                                   "record", "warn", "raise"};
constexpr std::string_view name_of(OnNonFinite action) {
  return name_in(kOnNonFiniteNames, action);
}

constexpr bool reduces(Collective collective) {
  return collective == Collective::allreduce || collective == Collective::reducescatter ||
         collective == Collective::reduce;
}

constexpr bool is_pairwise(Collective collective) { return collective >= Collective::send; }

constexpr bool has_root(Collective collective) {
  return collective == Collective::broadcast || collective >= Collective::reduce;
}

/// Whether ranks may differ in their inputs' first dimension.
constexpr bool has_variable_rows(Collective collective) {
  return collective == Collective::allgather || collective == Collective::alltoall ||
         collective == Collective::gather || collective == Collective::scatter;
}

/// Whether the output has the input's shape, and each element depends only on the inputs' elements
/// at the same position.
constexpr bool is_elementwise(Collective collective) {
  return !has_variable_rows(collective) && collective != Collective::reducescatter;
}

/// How many of `rows` go to `member` in an even split. The lowest members get the remainder.
constexpr std::int64_t even_share(std::int64_t rows, int member, int members) {
  return (rows / members) + (member < rows % members ? 1 : 0);
}

/// Throws for any mistake that shows without asking other ranks, and resets the fields that the
/// collective ignores. Returns the size of the inputs in bytes.
std::int64_t validate(Request& request, std::span<const int> members, int rank);

}  // namespace roundel

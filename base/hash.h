#pragma once

#include <cstddef>
#include <cstdint>

namespace roundel {

/// Fibonacci hashing into a table of 2^`bits` slots. It spreads evenly spaced values, such as
/// addresses, well.
constexpr std::size_t hash_to_slot(std::uint64_t value, int bits) {
  constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;  // 2^64 divided by that ratio.
  return (value * kGoldenRatio) >> (64 - bits);
}

}  // namespace roundel

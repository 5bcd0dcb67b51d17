// The overflow threshold of each float type, for host and device code.
#pragma once

#include <limits>

#include "base/half.h"

namespace roundel {

/// The smallest magnitude that rounds to infinity in `Stored`, given in the type in which `Stored`
/// is computed. `abs(x) < kOverflow` is also false for a NaN, so one comparison finds both.
template <class Stored>
inline constexpr Stored kOverflow = std::numeric_limits<Stored>::infinity();
template <>
inline constexpr float kOverflow<Float16> = 0x1.ffep15F;
template <>
inline constexpr float kOverflow<BFloat16> = 0x1.ffp127F;

}  // namespace roundel

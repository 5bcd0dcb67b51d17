#pragma once

#include <limits>

#include "base/half.h"

namespace roundel {

/// The least magnitude that is not finite once it is rounded to a float type. Its own type is the
/// one in which that type is computed. No NaN compares below it, so one test finds both.
template <class Stored>
inline constexpr Stored kOverflow = std::numeric_limits<Stored>::infinity();
template <>
inline constexpr float kOverflow<Float16> = 0x1.ffep15F;
template <>
inline constexpr float kOverflow<BFloat16> = 0x1.ffp127F;

}  // namespace roundel

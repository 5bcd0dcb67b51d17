// The format of `Compression::int8`, for host and device code.
//
// A tensor is cut into blocks of 256 scalars, of which the last may be short. A block travels as a
// float32 step and then a signed byte for each scalar, which stands for that many steps.
#pragma once

#include <cstdint>

#include "base/half.h"

namespace roundel {

inline constexpr int kBlockScalars = 256;
inline constexpr int kStepBytes = sizeof(float);
inline constexpr int kEncodedBlockBytes = kStepBytes + kBlockScalars;

/// For scalars from the start of a block.
constexpr std::int64_t encoded_bytes(std::int64_t count) {
  return count + ((count + kBlockScalars - 1) / kBlockScalars * kStepBytes);
}

/// The values to which a block's scalars are rounded.
struct Grid {
  /// From the greatest of their magnitudes' bits, among which a NaN is above an Inf.
  ROUNDEL_HOST_DEVICE explicit Grid(std::uint32_t largest_bits) {
    const auto largest = same_bits<float>(largest_bits);
    // Beyond these limits, 127 steps or the inverse of one could overflow.
    is_finite = largest < 0x1p127F;
    if (!is_finite) {
      step = same_bits<float>(0x7fc00000U);
    } else if (largest >= 0x1p-118F) {
      step = largest / 127;
      inverse = 127 / largest;
    }
  }

  /// If not, the step is a NaN, the bytes are 0, and the block's residual stays as it was.
  bool is_finite;
  float step = 0;
  float inverse = 0;
};

/// The residual of consecutive scalars. Without one, the pointers are null.
struct Feedback {
  ROUNDEL_HOST_DEVICE Feedback from(std::int64_t skip) const {
    return before == nullptr ? *this : Feedback{before + skip, after + skip, factor};
  }

  const BFloat16* before = nullptr;
  BFloat16* after = nullptr;
  float factor = 1;
};

}  // namespace roundel

// The format of `Compression::int8`, for host and device code.
//
// A tensor is cut into *blocks* of 256 scalars, of which the last may be short. A block is encoded
// as a float32 *step* (its quantization scale), followed by one signed byte per scalar. A scalar's
// value is its byte times the step.
#pragma once

#include <cstdint>

#include "base/half.h"

namespace roundel {

inline constexpr int kBlockScalars = 256;
inline constexpr int kStepBytes = sizeof(float);
inline constexpr int kEncodedBlockBytes = kStepBytes + kBlockScalars;

/// The encoded size of `count` scalars that begin at the start of a block.
constexpr std::int64_t encoded_bytes(std::int64_t count) {
  return count + ((count + kBlockScalars - 1) / kBlockScalars * kStepBytes);
}

/// A block's quantization step, and its inverse.
struct Int8Scale {
  /// Takes the largest magnitude in the block as bits. Compared as bits, a NaN exceeds an Inf.
  ROUNDEL_HOST_DEVICE explicit Int8Scale(std::uint32_t largest_bits) {
    const auto largest = same_bits<float>(largest_bits);
    // Outside these limits, 127 * step or 1 / step could overflow.
    is_finite = largest < 0x1p127F;
    if (!is_finite) {
      step = same_bits<float>(0x7fc00000U);
    } else if (largest >= 0x1p-118F) {
      step = largest / 127;
      inverse = 127 / largest;
    }
  }

  /// If false, the step is a NaN, the bytes are 0, and the block's residual is carried over.
  bool is_finite;
  float step = 0;
  float inverse = 0;
};

/// Error feedback for consecutive scalars: `before * factor` is added to the input, and the new
/// quantization error is stored in `after`. Without a residual, both pointers are null.
struct Feedback {
  ROUNDEL_HOST_DEVICE Feedback from(std::int64_t skip) const {
    return before == nullptr ? *this : Feedback{before + skip, after + skip, factor};
  }

  const BFloat16* before = nullptr;
  BFloat16* after = nullptr;
  float factor = 1;
};

}  // namespace roundel

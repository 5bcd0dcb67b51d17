// The CPU kernels that convert between float32 and blocks of int8 (int8_format.h). The bits do not
// depend on the instruction set.
#pragma once

#include "collectives/kernels/int8_format.h"
#include "collectives/kernels/kernels.h"

namespace roundel {

/// The arguments of one fused pass that sums, quantizes and stores the error. The arrays must begin
/// at the start of a block.
struct Quantization {
  /// float32, or null for zeros. The residual is added first, and then the addends in their order.
  const std::byte* values = nullptr;
  Feedback feedback{};
  /// Encoded blocks to add to `values`.
  Sources addends{};
  /// Multiplies the steps that are written, but not the residual.
  float scale = 1;
  std::byte* encoded = nullptr;
  /// Unless it is null, it gets the dequantized `encoded`. It may alias `values`.
  std::byte* decoded = nullptr;
};

void quantize(const Quantization& job, std::int64_t count);
void dequantize(const std::byte* encoded, std::int64_t count, std::byte* floats);

}  // namespace roundel

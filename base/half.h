// The two 16-bit float formats, for host and device code. Both round to nearest even.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define ROUNDEL_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define ROUNDEL_HOST_DEVICE inline
#endif

namespace roundel {

template <class To, class From>
ROUNDEL_HOST_DEVICE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  ROUNDEL_HOST_DEVICE explicit BFloat16(float value) {
    const auto wide = same_bits<std::uint32_t>(value);
    const bool is_nan = (wide & 0x7fffffffU) > 0x7f800000U;
    const std::uint32_t rounded = is_nan ? wide | 0x400000U : wide + 0x7fffU + ((wide >> 16) & 1U);
    bits = static_cast<std::uint16_t>(rounded >> 16);
  }
  ROUNDEL_HOST_DEVICE explicit operator float() const {
    return same_bits<float>(std::uint32_t{bits} << 16);
  }
};

struct Float16 {
  std::uint16_t bits;

  Float16() = default;
#ifdef __CUDA_ARCH__
  __device__ explicit Float16(float value) : bits(__half_as_ushort(__float2half_rn(value))) {}
  __device__ explicit operator float() const { return __half2float(__ushort_as_half(bits)); }
#else
  ROUNDEL_HOST_DEVICE explicit Float16(float value) {
    const auto wide = same_bits<std::uint32_t>(value);
    const std::uint32_t magnitude = wide & 0x7fffffffU;
    std::uint32_t narrow = 0;
    if (magnitude >= 0x47800000U) {  // 65536 and up, or NaN
      narrow = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
    } else if (magnitude < 0x38800000U) {  // Subnormal: adding 0.5F rounds it to a step of 2^-24.
      narrow = same_bits<std::uint32_t>(same_bits<float>(magnitude) + 0.5F) - 0x3f000000U;
    } else {
      narrow = (magnitude - 0x38000000U + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
    }
    bits = static_cast<std::uint16_t>(((wide >> 16) & 0x8000U) | narrow);
  }
  ROUNDEL_HOST_DEVICE explicit operator float() const {
    const std::uint32_t magnitude = bits & 0x7fffU;
    std::uint32_t wide = (magnitude << 13) + (magnitude >= 0x7c00U ? 0x70000000U : 0x38000000U);
    if (magnitude < 0x400U) {
      wide = same_bits<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    }
    return same_bits<float>(wide | ((bits & 0x8000U) << 16));
  }
#endif
};

}  // namespace roundel

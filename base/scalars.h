// Dispatch from a `DType` to the C++ type of its scalars.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include "base/half.h"
#include "roundel/tensor.h"

namespace roundel {

/// Calls `visit` with a value of the C++ type that stores one scalar of `dtype`.
template <class Visit>
decltype(auto) with_scalar(DType dtype, Visit&& visit) {
  switch (dtype) {
    case DType::float32:
    case DType::complex64: return visit(float{});
    case DType::float64:
    case DType::complex128: return visit(double{});
    case DType::float16: return visit(Float16{});
    case DType::bfloat16: return visit(BFloat16{});
    case DType::int8: return visit(std::int8_t{});
    case DType::int16: return visit(std::int16_t{});
    case DType::int32: return visit(std::int32_t{});
    case DType::int64: return visit(std::int64_t{});
    case DType::uint16: return visit(std::uint16_t{});
    case DType::uint32: return visit(std::uint32_t{});
    case DType::uint64: return visit(std::uint64_t{});
    case DType::uint8:
    case DType::boolean: break;
  }
  return visit(std::uint8_t{});
}

/// An integer times a factor: computed in double, truncated toward zero and clamped to the type.
template <class Int>
ROUNDEL_HOST_DEVICE Int scale_integer(Int value, double factor) {
  if (factor == 1.0) return value;
  constexpr Int kLowest = std::numeric_limits<Int>::min();
  constexpr Int kHighest = std::numeric_limits<Int>::max();
  const double scaled = static_cast<double>(value) * factor;
  if (scaled <= static_cast<double>(kLowest)) return kLowest;
  return scaled >= static_cast<double>(kHighest) ? kHighest : static_cast<Int>(scaled);
}

}  // namespace roundel

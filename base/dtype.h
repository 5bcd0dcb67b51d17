#pragma once

#include <string_view>

#include "roundel/request.h"

namespace roundel {

constexpr bool is_float(DType dtype) { return dtype <= DType::bfloat16; }
constexpr bool is_integer(DType dtype) { return dtype >= DType::int8 && dtype <= DType::uint64; }
constexpr bool is_complex(DType dtype) { return dtype >= DType::complex64; }

/// A complex element is handled as two of this type.
constexpr DType scalar_type(DType dtype) {
  if (dtype == DType::complex64) return DType::float32;
  return dtype == DType::complex128 ? DType::float64 : dtype;
}

constexpr int scalars_per_element(DType dtype) { return is_complex(dtype) ? 2 : 1; }

constexpr DType wire_type(DType scalar, Compression compression) {
  if (scalar != DType::float32 || compression == Compression::none) return scalar;
  return compression == Compression::fp16 ? DType::float16 : DType::bfloat16;
}

/// Each is empty for a value outside its enumeration.
std::string_view name_of(DType dtype);
std::string_view name_of(ReduceOp op);
std::string_view name_of(Collective collective);
std::string_view name_of(Compression compression);

}  // namespace roundel

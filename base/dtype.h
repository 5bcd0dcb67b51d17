// Properties and names of data types, reduce ops, collectives and compression modes.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "roundel/request.h"

namespace roundel {

constexpr bool is_float(DType dtype) { return dtype <= DType::bfloat16; }
constexpr bool is_integer(DType dtype) { return dtype >= DType::int8 && dtype <= DType::uint64; }
constexpr bool is_complex(DType dtype) { return dtype >= DType::complex64; }

/// The type of one scalar. A complex element is handled as two scalars.
constexpr DType scalar_type(DType dtype) {
  if (dtype == DType::complex64) return DType::float32;
  return dtype == DType::complex128 ? DType::float64 : dtype;
}

constexpr int scalars_per_element(DType dtype) { return is_complex(dtype) ? 2 : 1; }

/// The scalar type that is sent between hosts. Compression casts only float32, and not complex64.
/// int8 compression is not a cast: its algorithm takes float32 and quantizes it.
constexpr DType wire_type(DType dtype, Compression compression) {
  const bool casts = compression == Compression::fp16 || compression == Compression::bf16;
  if (dtype != DType::float32 || !casts) return scalar_type(dtype);
  return compression == Compression::fp16 ? DType::float16 : DType::bfloat16;
}

inline constexpr std::array<std::string_view, 15> kDTypeNames{
    "float32", "float64", "float16", "bfloat16", "int8", "int16",     "int32",     "int64",
    "uint8",   "uint16",  "uint32",  "uint64",   "bool", "complex64", "complex128"};
inline constexpr std::array<std::string_view, 6> kReduceOpNames{"average", "sum", "adasum",
                                                                "min",     "max", "product"};
inline constexpr std::array<std::string_view, 11> kCollectiveNames{
    "allreduce", "allgather", "broadcast", "alltoall", "reducescatter", "barrier",
    "reduce",    "gather",    "scatter",   "send",     "receive"};
inline constexpr std::array<std::string_view, 4> kCompressionNames{"none", "fp16", "bf16", "int8"};

/// Returns an empty name for a value outside its enumeration.
template <class Enum>
constexpr std::string_view name_in(std::span<const std::string_view> names, Enum value) {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? names[index] : "";
}

constexpr std::string_view name_of(DType dtype) { return name_in(kDTypeNames, dtype); }
constexpr std::string_view name_of(ReduceOp op) { return name_in(kReduceOpNames, op); }
constexpr std::string_view name_of(Collective kind) { return name_in(kCollectiveNames, kind); }
constexpr std::string_view name_of(Compression kind) { return name_in(kCompressionNames, kind); }

}  // namespace roundel

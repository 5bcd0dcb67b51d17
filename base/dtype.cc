#include "base/dtype.h"

#include <initializer_list>

namespace roundel {
namespace {

template <class Enum>
std::string_view pick(Enum value, std::initializer_list<std::string_view> names) {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? names.begin()[index] : "";
}

}  // namespace

std::string_view name_of(DType dtype) {
  return pick(dtype,
              {"float32", "float64", "float16", "bfloat16", "int8", "int16", "int32", "int64",
               "uint8", "uint16", "uint32", "uint64", "bool", "complex64", "complex128"});
}

std::string_view name_of(ReduceOp op) {
  return pick(op, {"average", "sum", "", "min", "max", "product"});
}

std::string_view name_of(Collective collective) {
  return pick(collective, {"allreduce", "allgather", "broadcast", "alltoall", "reducescatter",
                           "barrier", "reduce", "gather", "scatter", "send", "receive"});
}

std::string_view name_of(Compression compression) {
  return pick(compression, {"none", "fp16", "bf16"});
}

}  // namespace roundel

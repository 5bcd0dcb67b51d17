// Tensors for tests. They use none of the runtime's own conversions or layouts, so they are an
// independent reference.
#pragma once

#include <vector>

#include "roundel/roundel.h"

namespace roundel::test {

/// Scalars in logical order. A complex element is two.
using Values = std::vector<double>;

inline const std::vector<DType> kAllTypes{
    DType::float32, DType::float64, DType::float16, DType::bfloat16,  DType::int8,
    DType::int16,   DType::int32,   DType::int64,   DType::uint8,     DType::uint16,
    DType::uint32,  DType::uint64,  DType::boolean, DType::complex64, DType::complex128};

inline constexpr std::array kAllOps{ReduceOp::sum, ReduceOp::average, ReduceOp::min, ReduceOp::max,
                                    ReduceOp::product};

/// For float16 and bfloat16, from the formats' definitions. Encoding rounds to nearest even.
double decode_half(DType half, std::uint16_t bits);
std::uint16_t encode_half(DType half, double value);

double load_scalar(DType scalar, const std::byte* from);
void store_scalar(DType scalar, double value, std::byte* to);

Values values_of(const Tensor& tensor);
void fill(const Tensor& tensor, const Values& values);

/// Owns exactly the memory of one tensor, so that a sanitizer detects any overrun.
class Array {
 public:
  /// It starts out as zeros, unless there are `values`.
  Array(DType dtype, const Dims& shape, const Values& values = {}, const Dims& strides = {});

  const Tensor& tensor() const { return tensor_; }
  Values values() const { return values_of(tensor_); }
  const std::shared_ptr<std::vector<std::byte>>& memory() const { return memory_; }

 private:
  std::shared_ptr<std::vector<std::byte>> memory_;
  Tensor tensor_;
};

/// An allreduce that sums one float64 into an output that the runtime allocates.
Request sum_request(double value, std::string name = "", int process_set = kWorld);
/// Waits, and returns the first output.
Values result_of(const Handle& handle);
void barrier(Runtime& runtime, int process_set = kWorld);

}  // namespace roundel::test

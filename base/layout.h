// Where a tensor's elements lie. "Logical order" is row-major order over its shape.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "roundel/tensor.h"

namespace roundel {

/// Both reject a result that does not fit.
std::int64_t checked_add(std::int64_t a, std::int64_t b);
std::int64_t checked_multiply(std::int64_t a, std::int64_t b);

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
constexpr std::int64_t round_up(std::int64_t a, std::int64_t b) { return ceil_div(a, b) * b; }

/// The product of the dimensions from `first` on.
std::int64_t element_count(const Dims& shape, std::size_t first = 0);
std::int64_t byte_count(DType dtype, const Dims& shape);
std::string to_string(const Dims& dims);

/// Whether logical order is memory order, with no gaps.
bool is_contiguous(const Tensor& tensor);
/// For a tensor that is contiguous once permuted (channels-last, say), its dimensions from the
/// outermost in memory to the innermost. Empty for every other tensor, contiguous ones included.
Dims dense_permutation(const Tensor& tensor);

/// A tensor's shape and strides in scalars, with neighbouring dimensions merged where they can be.
struct StridedLayout {
  explicit StridedLayout(const Tensor& tensor);

  /// Copy `count` scalars, from the `first` in logical order, out of or into the tensor at `base`.
  void gather(const std::byte* base, std::int64_t first, std::int64_t count, std::byte* to) const;
  void scatter(std::byte* base, std::int64_t first, std::int64_t count,
               const std::byte* from) const;

  DType scalar;
  Dims shape;
  Dims strides;
};

}  // namespace roundel

// Shapes, strides and overflow-checked sizes of tensors. "Logical order" is row-major order over a
// tensor's shape, whatever its strides are.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "roundel/tensor.h"

namespace roundel {

[[noreturn]] void reject_overflow(std::int64_t a, char operation, std::int64_t b);

inline std::int64_t checked_add(std::int64_t a, std::int64_t b) {
  std::int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) reject_overflow(a, '+', b);
  return sum;
}

inline std::int64_t checked_multiply(std::int64_t a, std::int64_t b) {
  std::int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) reject_overflow(a, 'x', b);
  return product;
}

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
constexpr std::int64_t round_up(std::int64_t a, std::int64_t b) { return ceil_div(a, b) * b; }

/// The product of the dimensions from `first` on.
inline std::int64_t element_count(const Dims& shape, std::size_t first = 0) {
  std::int64_t count = 1;
  for (std::size_t d = first; d < shape.size(); ++d) count = checked_multiply(count, shape[d]);
  return count;
}

inline std::int64_t byte_count(DType dtype, const Dims& shape) {
  return checked_multiply(element_count(shape), static_cast<std::int64_t>(size_of(dtype)));
}

std::string to_string(const Dims& dims);

/// Whether logical order is memory order, with no gaps.
inline bool is_contiguous(const Tensor& tensor) {
  std::int64_t expected = 1;
  for (std::size_t d = tensor.strides.size(); d-- > 0; expected *= tensor.shape[d]) {
    if (tensor.shape[d] != 1 && tensor.strides[d] != expected) {
      return element_count(tensor.shape) == 0;
    }
  }
  return true;
}

/// For a tensor that is contiguous after a permutation (such as channels-last), returns its
/// dimensions from the outermost in memory to the innermost. Returns nothing for any other tensor,
/// including a contiguous one.
Dims dense_permutation(const Tensor& tensor);

/// Packs and unpacks a strided tensor. Shape and strides count scalars, and adjacent dimensions are
/// merged where possible.
struct StridedLayout {
  explicit StridedLayout(const Tensor& tensor);

  /// These copy `count` scalars out of or into the tensor at `base`, starting at index `first` in
  /// logical order.
  void gather(const std::byte* base, std::int64_t first, std::int64_t count, std::byte* to) const;
  void scatter(std::byte* base, std::int64_t first, std::int64_t count,
               const std::byte* from) const;

  bool operator==(const StridedLayout&) const = default;

  DType scalar;
  Dims shape;
  Dims strides;
};

}  // namespace roundel

#include "base/layout.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "base/dtype.h"
#include "base/errors.h"
#include "base/scalars.h"

namespace roundel {
namespace {

/// Calls `copy(offset, stride, length)` for each run along the innermost dimension.
template <class Copy>
void for_each_row(const StridedLayout& layout, std::int64_t first, std::int64_t count, Copy copy) {
  const std::size_t inner = layout.shape.size() - 1;
  Dims index = layout.shape;
  std::int64_t offset = 0;
  for (std::size_t d = inner + 1; d-- > 0; first /= layout.shape[d]) {
    index[d] = first % layout.shape[d];
    offset += index[d] * layout.strides[d];
  }
  while (count > 0) {
    const std::int64_t length = std::min(count, layout.shape[inner] - index[inner]);
    copy(offset, layout.strides[inner], length);
    count -= length;
    offset -= index[inner] * layout.strides[inner];
    index[inner] = 0;
    for (std::size_t d = inner; d-- > 0;) {
      offset += layout.strides[d];
      if (++index[d] < layout.shape[d]) break;
      offset -= index[d] * layout.strides[d];
      index[d] = 0;
    }
  }
}

void copy_strided(DType scalar, std::byte* to, std::int64_t to_stride, const std::byte* from,
                  std::int64_t from_stride, std::int64_t count) {
  with_scalar(scalar, [&](auto value) {
    constexpr std::int64_t kSize = sizeof value;
    if (to_stride == 1 && from_stride == 1) {
      std::memcpy(to, from, count * kSize);
      return;
    }
    for (std::int64_t i = 0; i < count; ++i) {
      std::memcpy(to + (i * to_stride * kSize), from + (i * from_stride * kSize), kSize);
    }
  });
}

}  // namespace

void reject_overflow(std::int64_t a, char operation, std::int64_t b) {
  reject("the size {} {} {} overflows 64 bits", a, operation, b);
}

std::string to_string(const Dims& dims) {
  return fmt::format("[{}]", fmt::join(dims.begin(), dims.end(), ", "));
}

Dims dense_permutation(const Tensor& tensor) {
  if (is_contiguous(tensor)) return {};
  Dims order;
  for (std::size_t d = 0; d < tensor.shape.size(); ++d) {
    if (tensor.shape[d] != 1) order.push_back(static_cast<std::int64_t>(d));
  }
  std::sort(order.begin(), order.end(),
            [&](auto a, auto b) { return tensor.strides[a] > tensor.strides[b]; });
  Tensor permuted;
  for (const std::int64_t d : order) {
    permuted.shape.push_back(tensor.shape[d]);
    permuted.strides.push_back(tensor.strides[d]);
  }
  return is_contiguous(permuted) ? order : Dims{};
}

StridedLayout::StridedLayout(const Tensor& tensor) : scalar(scalar_type(tensor.dtype)) {
  const auto append = [&](std::int64_t extent, std::int64_t stride) {
    if (extent == 1) return;
    if (!shape.empty() && strides[shape.size() - 1] == extent * stride) {
      shape[shape.size() - 1] *= extent;
      strides[shape.size() - 1] = stride;
      return;
    }
    shape.push_back(extent);
    strides.push_back(stride);
  };
  const int parts = scalars_per_element(tensor.dtype);
  for (std::size_t d = 0; d < tensor.shape.size(); ++d) {
    append(tensor.shape[d], tensor.strides[d] * parts);
  }
  append(parts, 1);
}

void StridedLayout::gather(const std::byte* base, std::int64_t first, std::int64_t count,
                           std::byte* to) const {
  const auto size = static_cast<std::int64_t>(size_of(scalar));
  for_each_row(*this, first, count, [&](auto offset, auto stride, auto length) {
    copy_strided(scalar, to, 1, base + (offset * size), stride, length);
    to += length * size;
  });
}

void StridedLayout::scatter(std::byte* base, std::int64_t first, std::int64_t count,
                            const std::byte* from) const {
  const auto size = static_cast<std::int64_t>(size_of(scalar));
  for_each_row(*this, first, count, [&](auto offset, auto stride, auto length) {
    copy_strided(scalar, base + (offset * size), stride, from, 1, length);
    from += length * size;
  });
}

}  // namespace roundel

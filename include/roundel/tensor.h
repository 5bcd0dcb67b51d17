// `Tensor`, a framework-neutral view of memory, with its element type and shape.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <vector>

namespace roundel {

enum class DType : std::uint8_t {
  float32,
  float64,
  float16,
  bfloat16,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  boolean,
  complex64,
  complex128,
};

/// Bytes in one element.
constexpr std::size_t size_of(DType dtype) {
  switch (dtype) {
    case DType::float16:
    case DType::bfloat16:
    case DType::int16:
    case DType::uint16: return 2;
    case DType::float32:
    case DType::int32:
    case DType::uint32: return 4;
    case DType::float64:
    case DType::int64:
    case DType::uint64:
    case DType::complex64: return 8;
    case DType::complex128: return 16;
    default: return 1;
  }
}

/// A shape or strides. Up to four dimensions need no allocation.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values)) {}
  explicit Dims(std::span<const std::int64_t> values) {
    for (const std::int64_t value : values) push_back(value);
  }

  std::size_t size() const { return spilled_.empty() ? local_size_ : spilled_.size(); }
  bool empty() const { return size() == 0; }
  const std::int64_t* begin() const { return spilled_.empty() ? local_.data() : spilled_.data(); }
  std::int64_t* begin() { return spilled_.empty() ? local_.data() : spilled_.data(); }
  const std::int64_t* end() const { return begin() + size(); }
  std::int64_t* end() { return begin() + size(); }
  std::int64_t operator[](std::size_t index) const { return begin()[index]; }
  std::int64_t& operator[](std::size_t index) { return begin()[index]; }

  void push_back(std::int64_t value) {
    if (local_size_ < local_.size()) {
      local_[local_size_++] = value;
      return;
    }
    if (spilled_.empty()) spilled_.assign(local_.begin(), local_.end());
    spilled_.push_back(value);
  }

  friend bool operator==(const Dims& a, const Dims& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  std::size_t local_size_ = 0;
  std::array<std::int64_t, 4> local_{};
  std::vector<std::int64_t> spilled_;
};

/// The `device` of a tensor in host memory.
inline constexpr int kCpu = -1;

/// A view of memory. It does not own that memory.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::float32;
  Dims shape{};
  Dims strides{};     ///< In elements, of any sign. Empty means row-major and dense.
  int device = kCpu;  ///< `kCpu`, or the index of a CUDA device.
};

}  // namespace roundel

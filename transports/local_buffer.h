// Allocates memory on the NUMA node where this rank runs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

namespace roundel {

/// If this rank is bound to one NUMA node, the untouched pages will be allocated there, whichever
/// process or device touches them first. Otherwise the first-touch policy applies.
void place_locally(std::span<std::byte> pages);

/// Zeroed, page-aligned and placed locally. A page costs nothing until it is touched, and a forked
/// child does not inherit it.
class LocalBuffer {
 public:
  LocalBuffer() = default;
  explicit LocalBuffer(std::int64_t size);
  LocalBuffer(LocalBuffer&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  LocalBuffer& operator=(LocalBuffer&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~LocalBuffer();

  std::byte* data() const { return bytes_.data(); }
  std::int64_t size() const { return std::ssize(bytes_); }
  std::span<std::byte> span() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
};

}  // namespace roundel

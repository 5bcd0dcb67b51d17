#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

#include "base/errors.h"
#include "base/process.h"

namespace roundel {

/// Owns a memory mapping of part of a shared file.
class Mapping {
 public:
  Mapping(const Descriptor& file, std::int64_t offset, std::int64_t size)
      : data_(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), offset)),
        size_(size) {
    check_system(data_ == MAP_FAILED ? -1 : 0, "map shared memory");
    // A data loader's forked workers should neither touch this memory nor be charged for it.
    madvise(data_, size_, MADV_DONTFORK);
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { munmap(data_, size_); }

  /// New memory is zeroed, and all zeros must be a valid `T`.
  template <class T>
  T* at(std::int64_t offset) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(data_) + offset);
  }

  /// Frees the underlying pages, for all processes that map them.
  void discard() const { madvise(data_, size_, MADV_REMOVE); }

 private:
  void* data_;
  std::int64_t size_;
};

}  // namespace roundel

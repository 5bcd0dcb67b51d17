#pragma once

#include <nanobind/nanobind.h>

#include <utility>

namespace roundel::python {

namespace nb = nanobind;

/// Keeps a PyTorch tensor's memory where it is. A reference to the tensor would not: `.data =`,
/// `set_` and `module.to()` give it another storage, and `resize_` reallocates the one that it has.
/// All of it needs the GIL.
class StorageHold {
 public:
  /// Call it once, when PyTorch is loaded.
  static void prepare(nb::handle tensor_type);
  /// Whether an operation on the CPU is using the storage.
  static bool is_held(nb::handle storage);

  StorageHold() = default;
  /// On the CPU, PyTorch refuses to resize the storage until the hold ends. On a GPU it may, since
  /// its allocator orders that behind the stream's work.
  StorageHold(nb::handle tensor, bool is_on_cpu);
  StorageHold(StorageHold&& other) noexcept
      : storage_(std::move(other.storage_)), pinned_(std::exchange(other.pinned_, nullptr)) {}
  StorageHold& operator=(StorageHold&& other) noexcept {
    std::swap(storage_, other.storage_);
    std::swap(pinned_, other.pinned_);
    return *this;
  }
  ~StorageHold() {
    if (pinned_ != nullptr) unpin();
  }

 private:
  void unpin();

  nb::object storage_;
  /// The `c10::StorageImpl`, if this is one of the holds that keep it from being resized.
  char* pinned_ = nullptr;
};

}  // namespace roundel::python

#pragma once

#include <memory>
#include <vector>

#include "storage_hold.h"
#include "tensors.h"

namespace roundel::python {

/// The memory of one operation's tensors and arrays. It needs the GIL.
class HeldMemory {
 public:
  /// Fills a blank `view` with the object's memory, and keeps that memory.
  void add(nb::handle object, bool is_written, Tensor& view) {
    // Most operations have one tensor, which then costs no allocation.
    Hold& hold = is_empty_ ? first_ : others_.emplace_back();
    is_empty_ = false;
    if (!borrow_tensor(object, view)) hold.owner = import_tensor(object, is_written, view);
    if (is_torch_tensor(object)) hold.storage = StorageHold(object, view.device == kCpu);
  }

  /// For an operation that may outlive the call which made it. The last copy may end on a thread
  /// that would have to wait for the GIL, so the memory is then kept until `release_abandoned`.
  std::shared_ptr<HeldMemory> share() && {
    struct Shared {
      explicit Shared(HeldMemory&& held) : memory(std::move(held)) {}
      Shared(const Shared&) = delete;
      ~Shared() {
        if (!memory.is_empty_) abandon(std::move(memory));
      }
      HeldMemory memory;
    };
    const auto shared = std::make_shared<Shared>(std::move(*this));
    return {shared, &shared->memory};
  }
  static void release_abandoned();

 private:
  struct Hold {
    std::shared_ptr<void> owner;
    StorageHold storage;
  };

  static void abandon(HeldMemory&& memory);

  Hold first_;
  std::vector<Hold> others_;
  bool is_empty_ = true;
};

}  // namespace roundel::python

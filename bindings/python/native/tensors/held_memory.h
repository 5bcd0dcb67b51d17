#pragma once

#include <memory>
#include <vector>

#include "tensors/adapter.h"

namespace roundel::python {

/// Holds the memory of all of one operation's tensors. It needs the GIL.
class HeldMemory {
 public:
  /// Describes the object's memory in `view`, which must be blank, and holds that memory.
  void add(nb::handle object, bool is_written, Tensor& view) {
    // Most operations have one tensor, which then costs no allocation.
    MemoryHold& hold = is_empty_ ? first_ : others_.emplace_back();
    is_empty_ = false;
    hold = adapter_for(object).import_tensor(object, is_written, view);
  }

  /// For an operation that may outlive the call which made it. The last copy may be destroyed on a
  /// thread that must not wait for the GIL, so the memory is then kept until `release_abandoned`.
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
  static void abandon(HeldMemory&& memory);

  MemoryHold first_;
  std::vector<MemoryHold> others_;
  bool is_empty_ = true;
};

}  // namespace roundel::python

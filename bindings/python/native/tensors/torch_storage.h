// Keeps a PyTorch tensor's memory where it is. A reference to the tensor would not: `.data =`,
// `set_` and `module.to()` give it another storage, and `resize_` reallocates the one that it has.
// Every call needs the GIL.
#pragma once

#include "tensors/adapter.h"

namespace roundel::python {

/// Call it once, when PyTorch is loaded.
void prepare_storage_holds(nb::handle tensor_type);
/// On the CPU, PyTorch refuses to resize the storage until the hold ends. On a GPU it may, since
/// its allocator orders that behind the stream's work.
MemoryHold hold_torch_storage(nb::handle tensor, bool is_on_cpu);
/// Whether an operation on the CPU is using the storage.
bool is_storage_held(nb::handle storage);

}  // namespace roundel::python

// Finds or allocates the output tensors of an operation.
#pragma once

#include "collectives/cuda/gpu.h"
#include "runtime/negotiation/signature.h"

namespace roundel {

/// Uninitialized memory for a tensor.
std::shared_ptr<void> allocate_on_host(std::int64_t bytes);

/// Returns the output for one operand, which must have `shape`. That is the tensor that the program
/// passed, or else new memory from its hook or from the runtime.
///
/// On failure it returns null and stores the error in the operation. This rank must still run the
/// collective then, since the other ranks depend on it.
const Tensor* provide_output(Operation& operation, const Signature& signature, std::size_t index,
                             const Dims& shape, Gpu& gpu);

}  // namespace roundel

#pragma once

#include "collectives/cuda/gpu.h"
#include "runtime/negotiation/signature.h"

namespace roundel {

/// The output of one of an operation's operands, which has to have `shape`: the one that the
/// program gave, or else new memory from its hook or from the runtime.
///
/// If there is none, it returns null and leaves the reason in the operation. This rank still takes
/// its steps then, since the others count on them.
const Tensor* provide_output(Operation& operation, const Signature& signature, std::size_t index,
                             const Dims& shape, Gpu& gpu);

}  // namespace roundel

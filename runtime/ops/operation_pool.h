// A pool that recycles the memory of asynchronous operations.
#pragma once

#include <memory>

#include "runtime/ops/operation.h"

namespace roundel {

/// Creates an operation in the memory of an earlier one, and reuses its name and operand buffers
/// too.
///
/// A training step has thousands of operations in flight and then frees them all, which is far more
/// than malloc's thread cache holds. Any thread may call it, and the operation may outlive its
/// runtime.
std::shared_ptr<Operation> make_pooled_operation(Request&& request);

}  // namespace roundel

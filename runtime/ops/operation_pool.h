#pragma once

#include <memory>

#include "runtime/ops/operation.h"

namespace roundel {

/// Makes an operation in the memory of an earlier one, its name and operand included.
///
/// A training step has thousands in flight and then frees them all, which is far more than malloc
/// keeps at hand. Any thread may call it, and the operation may outlive its runtime.
std::shared_ptr<Operation> make_pooled_operation(Request&& request);

}  // namespace roundel

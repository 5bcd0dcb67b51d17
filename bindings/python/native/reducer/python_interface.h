#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

/// Adds `Reducer`, `Gradients`, and the hooks that autograd calls.
void define_reducer(nanobind::module_& module);

}  // namespace roundel::python

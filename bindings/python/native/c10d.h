#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

/// What the backend for torch.distributed needs: waits with a time limit, and word of completion.
void define_c10d(nanobind::module_& module);

}  // namespace roundel::python

#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

/// Starting and ending the default runtime, and the calls that all its ranks make.
void define_lifecycle(nanobind::module_& module);

}  // namespace roundel::python

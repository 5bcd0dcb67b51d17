#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

/// The timeline, the counters and the flight recorder.
void define_diagnostics(nanobind::module_& module);

}  // namespace roundel::python

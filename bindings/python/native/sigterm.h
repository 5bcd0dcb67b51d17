#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

/// Lets a Python thread finish something before SIGTERM ends the process. A handler of Python's own
/// would not do: it waits for the main thread, which may be stuck.
void define_sigterm(nanobind::module_& module);

}  // namespace roundel::python

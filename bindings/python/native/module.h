// The parts of roundel._core. Each function is in the file of its name.
#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

/// Starting and ending the default runtime, and the calls that all its ranks make.
void define_lifecycle(nanobind::module_& module);
/// The gradient reducer behind PyTorch's optimizers. See reducer/python_interface.cc.
void define_reducer(nanobind::module_& module);
/// What the torch.distributed backend needs beyond the collectives: time limits and completions.
void define_c10d(nanobind::module_& module);
/// The timeline, the counters and the flight recorder.
void define_diagnostics(nanobind::module_& module);
/// Lets a Python thread finish something before SIGTERM ends the process. A Python signal handler
/// would not do: it waits for the main thread, which may be stuck.
void define_sigterm(nanobind::module_& module);

}  // namespace roundel::python

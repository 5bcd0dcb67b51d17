// Advances a PyTorch tensor's version counter, by which autograd notices that a tensor which it has
// saved was overwritten. Every call needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

namespace nb = nanobind;

/// Call it once, when PyTorch is loaded.
void prepare_version_counters();
/// Does nothing to an inference tensor, which has no counter.
void advance_version(nb::handle tensor);

}  // namespace roundel::python

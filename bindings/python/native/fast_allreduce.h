#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

namespace nb = nanobind;

/// A callable that stands in for `function`, which is `allreduce_` if it `waits` and otherwise
/// `allreduce_async_`. It submits calls for the process set `everyone` whose arguments have exactly
/// the usual types, and leaves all others to `function`, which alone says what is wrong with one.
nb::object make_fast_allreduce(nb::handle function, nb::handle everyone, bool waits);

}  // namespace roundel::python

#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

namespace nb = nanobind;

/// A callable that replaces `function`, a collective that `plan` describes. It submits calls whose
/// arguments have exactly the usual types, and leaves all others to `function`, which alone says
/// what is wrong with one. If `plan` is None, it leaves every call to `function`. `base` is its
/// base class, the same in every call. See _collectives/fast_path.py for both.
nb::object make_fast_path(nb::handle function, nb::handle plan, nb::handle base);

}  // namespace roundel::python

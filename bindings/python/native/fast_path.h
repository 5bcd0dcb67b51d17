#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

namespace nb = nanobind;

/// A callable that replaces `function`, a collective that `plan` describes (see _fast_path.py). It
/// submits calls whose arguments have exactly the usual types, and leaves all others to `function`,
/// which alone says what is wrong with one.
nb::object make_fast_path(nb::handle function, nb::handle plan);

}  // namespace roundel::python

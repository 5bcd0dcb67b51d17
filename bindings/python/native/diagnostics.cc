#include "diagnostics.h"

namespace roundel::python {

void define_diagnostics(nanobind::module_& /*module*/) {}

}  // namespace roundel::python

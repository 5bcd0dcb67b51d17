#pragma once

#include "operations.h"
#include "waiting.h"

namespace roundel::python {

/// Makes a call on the default runtime that may block.
template <class Call>
auto without_gil(Call call) {
  const std::shared_ptr<Runtime> runtime = session()->runtime();
  const Waiting waiting;
  return call(*runtime);
}

}  // namespace roundel::python

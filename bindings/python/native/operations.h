#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <unordered_map>

#include "roundel/roundel.h"

namespace roundel::python {

namespace nb = nanobind;

/// The default runtime, with the operations that Python holds integer handles to. The GIL guards
/// it.
class Session {
 public:
  explicit Session(std::shared_ptr<Runtime> runtime) : runtime_(std::move(runtime)) {}

  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }

  /// `inputs` and `outputs` are each one tensor or a tuple of them. The operation's value is
  /// `result`. If `outputs` is None, the runtime allocates them, and the value is
  /// `result(outputs, received_splits)`. Returns the value if it waits, or else a handle.
  nb::object submit(Request request, nb::handle inputs, nb::handle outputs, nb::handle result,
                    bool waits);
  /// None for an unknown handle.
  nb::object synchronize(std::int64_t id);
  bool poll(std::int64_t id);

 private:
  struct Outcome {
    nb::object result;
    std::size_t allocated_outputs;
    bool is_torch;
    int device;

    nb::object value(const Handle& handle) const;
  };
  struct Pending {
    Handle handle;
    Outcome outcome;
  };

  std::shared_ptr<Runtime> runtime_;
  std::unordered_map<std::int64_t, Pending> pending_;
  std::int64_t last_id_ = 0;
};

}  // namespace roundel::python

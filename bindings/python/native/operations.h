#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>

#include "handle_table.h"
#include "roundel/roundel.h"

namespace roundel::python {

namespace nb = nanobind;

/// Only a plain int will do: torch.distributed's ReduceOp.SUM would convert to Average.
std::optional<ReduceOp> as_reduce_op(nb::handle op);

/// The default runtime, with the operations that Python holds integer handles to. The GIL guards
/// it.
class Session {
 public:
  explicit Session(std::shared_ptr<Runtime> runtime) : runtime_(std::move(runtime)) {}

  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }

  /// `inputs` and `outputs` are each one tensor or a tuple of them. The operation's value is
  /// `result`. If `outputs` is None, the runtime allocates them, and the value is
  /// `result(outputs, received_splits)`. Returns the value if it waits, or else a handle.
  /// `residual` is None, or `(before, after, factor)` for the only input.
  nb::object submit(Request&& request, nb::handle inputs, nb::handle outputs, nb::handle result,
                    bool waits, nb::handle residual = nb::handle(Py_None));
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

  /// Waits without the GIL. If that is interrupted, the operation keeps its id.
  void await(std::int64_t id, const Handle& handle, void* stream);

  HandleTable<Pending> pending_;
  /// After the table, so that it stops before the tensors that it has borrowed from there go.
  std::shared_ptr<Runtime> runtime_;
  int last_device_ = kCpu;
};

/// The session that `init` has begun, or null.
std::shared_ptr<Session>& default_session();
/// The same, or a ValueError. A copy, so that another thread's shutdown cannot pull it away from
/// under a wait.
std::shared_ptr<Session> session();

}  // namespace roundel::python

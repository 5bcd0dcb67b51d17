#pragma once

#include <nanobind/nanobind.h>

#include <deque>
#include <memory>
#include <optional>

#include "handle_table.h"
#include "roundel/roundel.h"
#include "tensors/held_memory.h"
#include "waiting.h"

namespace roundel::python {

namespace nb = nanobind;

/// Only a plain int will do: torch.distributed's ReduceOp.SUM would convert to Average.
std::optional<ReduceOp> as_reduce_op(nb::handle op);

/// The default runtime, with the operations that Python holds integer handles to. The GIL guards
/// it.
class Session {
 public:
  /// A C extension may have started the runtime, which then outlasts the session.
  Session(std::shared_ptr<Runtime> runtime, bool owns_runtime)
      : runtime_(std::move(runtime)), owns_runtime_(owns_runtime) {}

  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  bool owns_runtime() const { return owns_runtime_; }

  /// `inputs` and `outputs` are each one tensor or a tuple of them. The operation's value is
  /// `result`. If `outputs` is None, the runtime allocates them, and the value is
  /// `result(outputs, received_splits)`. Returns the value if it waits, or else a handle.
  /// `residual` is None, or `(before, after, factor)` for the only input. With
  /// `cancels_on_timeout`, a wait that ends in a TimeoutError cancels the operation.
  nb::object submit(Request&& request, nb::handle inputs, nb::handle outputs, nb::handle result,
                    bool waits, nb::handle residual = nb::handle(Py_None),
                    bool cancels_on_timeout = false);
  /// None for an unknown handle.
  nb::object synchronize(std::int64_t id);
  bool poll(std::int64_t id);
  /// If it returns true, the handle is unknown from then on. False for an unknown handle.
  bool cancel(std::int64_t id);

 private:
  /// What it takes to make an operation's Python value.
  struct Outcome {
    nb::object result;
    std::size_t allocated_outputs;
    /// The adapter of the first input, which also makes the outputs.
    const TensorAdapter* adapter;
    int device;

    void* stream() const { return device != kCpu ? adapter->current_stream(device) : nullptr; }
    nb::object value(const Handle& handle) const;
  };
  struct Pending {
    Handle handle;
    Outcome outcome;
    /// Empty if the request's `keep_alive` holds the memory instead.
    HeldMemory memory;
    /// The integer that the program was given. If this is its last reference, the program has
    /// dropped the handle.
    nb::object id{};
  };

  nb::object take_value(std::int64_t id);
  /// Waits without the GIL. If that is interrupted, the operation keeps its id.
  void await(std::int64_t id, const Handle& handle, void* stream);

  nb::object add_pending(Pending&& pending);
  /// Lets go of finished operations whose handles the program has dropped, and returns how many.
  std::size_t sweep();
  /// The same, but only so often that a large table costs each call little.
  void sweep_now_and_then();

  HandleTable<Pending> pending_;
  std::size_t calls_since_sweep_ = 0;
  /// The latest handles to have been swept away.
  std::deque<std::int64_t> swept_;
  /// Declared after the table, so that it stops before the table releases any memory.
  std::shared_ptr<Runtime> runtime_;
  bool owns_runtime_;
};

/// The session that `init` has begun, or null.
std::shared_ptr<Session>& default_session();
/// The same, but raises ValueError if there is none. It returns a copy, so that another thread's
/// shutdown cannot free the session during a wait.
std::shared_ptr<Session> session();

/// Makes a call on the default runtime that may block.
template <class Call>
auto without_gil(Call call) {
  const std::shared_ptr<Runtime> runtime = session()->runtime();
  const Waiting waiting;
  return call(*runtime);
}

}  // namespace roundel::python

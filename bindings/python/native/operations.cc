#include "operations.h"

#include <string>

#include "tensors.h"
#include "waiting.h"

namespace roundel::python {
namespace {

void keep(Request& request, std::shared_ptr<void> owner, bool is_alone) {
  using Owners = std::vector<std::shared_ptr<void>>;
  if (is_alone) {
    request.keep_alive = std::move(owner);
    return;
  }
  if (!request.keep_alive) {
    request.keep_alive = std::make_shared<Owners>();
    static_cast<Owners*>(request.keep_alive.get())->reserve(2 * request.operands.capacity());
  }
  static_cast<Owners*>(request.keep_alive.get())->push_back(std::move(owner));
}

void add_operand(Request& request, nb::handle input, nb::handle output, bool is_only,
                 bool may_borrow) {
  const bool is_in_place = output.is(input);
  Operand& operand = request.operands.emplace_back();
  if (!may_borrow || !borrow_tensor(input, operand.input)) {
    keep(request, import_tensor(input, is_in_place, operand.input),
         is_only && (is_in_place || output.is_none()));
  }
  if (is_in_place) {
    operand.output = operand.input;
  } else if (!output.is_none()) {
    keep(request, import_tensor(output, true, operand.output.emplace()), false);
  }
}

void add_residual(Request& request, const nb::tuple& given) {
  Residual& residual = request.residuals.emplace_back();
  keep(request, import_tensor(given[0], false, residual.before), false);
  keep(request, import_tensor(given[1], true, residual.after), false);
  residual.factor = nb::cast<double>(given[2]);
}

}  // namespace

std::optional<ReduceOp> as_reduce_op(nb::handle op) {
  if (!PyLong_CheckExact(op.ptr())) return std::nullopt;
  int overflow = 0;
  const long code = PyLong_AsLongAndOverflow(op.ptr(), &overflow);  // -1 if it is too large.
  if (code < 0 || code > static_cast<long>(ReduceOp::product)) return std::nullopt;
  return static_cast<ReduceOp>(code);
}

std::shared_ptr<Session>& default_session() {
  // Never destroyed by C++: it holds Python objects, and `shutdown` runs while there is a Python.
  static auto& current = *new std::shared_ptr<Session>;
  return current;
}

std::shared_ptr<Session> session() {
  if (!default_session())
    throw nb::value_error("Roundel has not been initialized; call init() first");
  return default_session();
}

nb::object Session::submit(Request&& request, nb::handle inputs, nb::handle outputs,
                           nb::handle result, bool waits, nb::handle residual) {
  nb::handle first = inputs;
  if (nb::isinstance<nb::tuple>(inputs)) {
    const auto group = nb::borrow<nb::tuple>(inputs);
    request.operands.reserve(group.size());
    for (std::size_t index = 0; index < group.size(); ++index) {
      if (index == 0) first = group[0];
      add_operand(request, group[index],
                  outputs.is_none() ? nb::none() : nb::object(outputs[index]), false, false);
    }
  } else {
    // The table keeps the result until the wait is over. That is long enough except on a GPU,
    // where the next tensor probably is if the last one was.
    const bool may_borrow = !waits && result.is(inputs) && last_device_ == kCpu;
    request.operands.reserve(1);
    add_operand(request, inputs, outputs, residual.is_none(), may_borrow);
  }
  if (!residual.is_none()) add_residual(request, nb::cast<nb::tuple>(residual));
  const int device = request.operands.empty() ? kCpu : request.operands[0].input.device;
  if (device != kCpu) request.stream = current_stream(device);
  const std::size_t allocated_outputs = outputs.is_none() ? request.operands.size() : 0;
  Outcome outcome{nb::borrow(result), allocated_outputs,
                  allocated_outputs > 0 && is_torch_tensor(first), device};

  if (!waits) {
    last_device_ = device;
    return nb::int_(pending_.add({runtime_->submit(std::move(request)), std::move(outcome)}));
  }
  const Handle handle = [&] {
    const Waiting waiting;
    return runtime_->run(std::move(request));
  }();
  return outcome.value(handle);
}

nb::object Session::synchronize(std::int64_t id) {
  const Pending* found = pending_.find(id);
  if (found == nullptr) return nb::none();
  const int device = found->outcome.device;
  const bool is_ready = found->handle.ready();
  // The table can change whenever Python code runs, so `found` goes no further.
  const Pending pending = is_ready ? pending_.take(id) : *found;
  void* stream = device != kCpu ? current_stream(device) : nullptr;
  is_ready ? pending.handle.wait(stream) : await(id, pending.handle, stream);
  return pending.outcome.value(pending.handle);
}

void Session::await(std::int64_t id, const Handle& handle, void* stream) {
  try {
    const Waiting waiting;
    handle.wait(stream);
  } catch (const Error&) {
    if (handle.ready()) pending_.erase(id);
    throw;
  }
  pending_.erase(id);
}

bool Session::poll(std::int64_t id) {
  const Pending* found = pending_.find(id);
  if (found == nullptr) {
    throw nb::value_error(
        ("handle " + std::to_string(id) + " is unknown, or already synchronized").c_str());
  }
  // A copy, since freeing finished tensors can run Python code that changes the table.
  return Handle(found->handle).poll();
}

nb::object Session::Outcome::value(const Handle& handle) const {
  if (allocated_outputs == 0) return result;
  nb::list outputs;
  nb::list splits;
  for (std::size_t index = 0; index < allocated_outputs; ++index) {
    const Tensor* output = handle.output(index);
    outputs.append(output != nullptr ? export_tensor(*output, handle.output_memory(index), is_torch)
                                     : nb::none());
    nb::list rows;
    for (const std::int64_t count : handle.received_splits(index)) rows.append(count);
    splits.append(rows);
  }
  return result(outputs, splits);
}

}  // namespace roundel::python

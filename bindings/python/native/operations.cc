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
  if (!request.keep_alive) request.keep_alive = std::make_shared<Owners>();
  static_cast<Owners*>(request.keep_alive.get())->push_back(std::move(owner));
}

void add_operand(Request& request, nb::handle input, nb::handle output, bool is_only) {
  const bool is_in_place = output.is(input);
  Imported imported = import_tensor(input, is_in_place);
  Operand& operand = request.operands.emplace_back(std::move(imported.tensor));
  keep(request, std::move(imported.owner), is_only && (is_in_place || output.is_none()));
  if (is_in_place) {
    operand.output = operand.input;
  } else if (!output.is_none()) {
    imported = import_tensor(output, true);
    operand.output = std::move(imported.tensor);
    keep(request, std::move(imported.owner), false);
  }
}

}  // namespace

nb::object Session::submit(Request request, nb::handle inputs, nb::handle outputs,
                           nb::handle result, bool waits) {
  nb::handle first = inputs;
  if (nb::isinstance<nb::tuple>(inputs)) {
    const auto group = nb::borrow<nb::tuple>(inputs);
    request.operands.reserve(group.size());
    for (std::size_t index = 0; index < group.size(); ++index) {
      if (index == 0) first = group[0];
      add_operand(request, group[index],
                  outputs.is_none() ? nb::none() : nb::object(outputs[index]), false);
    }
  } else {
    request.operands.reserve(1);
    add_operand(request, inputs, outputs, true);
  }
  const int device = request.operands.empty() ? kCpu : request.operands[0].input.device;
  if (device != kCpu) request.stream = current_stream(device);
  Outcome outcome{nb::borrow(result), outputs.is_none() ? request.operands.size() : 0,
                  is_torch_tensor(first), device};

  if (!waits) {
    Handle handle = runtime_->submit(std::move(request));
    pending_.emplace(++last_id_, Pending{std::move(handle), std::move(outcome)});
    return nb::int_(last_id_);
  }
  const Handle handle = [&] {
    const Waiting waiting;
    return runtime_->run(std::move(request));
  }();
  return outcome.value(handle);
}

nb::object Session::synchronize(std::int64_t id) {
  auto entry = pending_.extract(id);
  if (entry.empty()) return nb::none();
  const auto& [handle, outcome] = entry.mapped();
  void* stream = outcome.device != kCpu ? current_stream(outcome.device) : nullptr;
  if (handle.ready()) {
    handle.wait(stream);
    return outcome.value(handle);
  }
  try {
    const Waiting waiting;
    handle.wait(stream);
  } catch (const nb::python_error&) {
    pending_.insert(std::move(entry));  // Only the wait was interrupted.
    throw;
  }
  return outcome.value(handle);
}

bool Session::poll(std::int64_t id) {
  const auto entry = pending_.find(id);
  if (entry == pending_.end()) {
    throw nb::value_error(
        ("handle " + std::to_string(id) + " is unknown, or already synchronized").c_str());
  }
  // A copy, since freeing finished tensors can run Python code that changes the table.
  return Handle(entry->second.handle).poll();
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

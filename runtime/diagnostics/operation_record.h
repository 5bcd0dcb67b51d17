#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "runtime/ops/operation.h"

namespace roundel {

/// What the flight recorder and the timeline keep of one operation.
struct OperationRecord {
  static constexpr std::size_t kLongestName = 256;
  static constexpr std::size_t kLongestMessage = 1024;

  /// Copies the fields that do not change in flight. It reuses the record's existing buffers.
  void describe(const Operation& operation) {
    const Request& request = operation.request;
    order = operation.trace.order;
    collective = request.collective;
    control = operation.control;
    op = request.op;
    root = request.root;
    bytes = operation.bytes;
    tensors = static_cast<int>(request.operands.size());
    if (!name.empty() || !request.name.empty()) name.assign(request.name, 0, kLongestName);
    if (!label.empty() || !request.label.empty()) label.assign(request.label, 0, kLongestName);
    if (tensors == 0) return;
    const Tensor& input = request.operands[0].input;
    dtype = input.dtype;
    on_gpu = input.device != kCpu;
    shape = input.shape;
  }

  void describe_finished(const Operation& operation, Clock::time_point now) {
    describe(operation);
    ended = now;
    error = operation.error ? std::optional(operation.error->code()) : std::nullopt;
    if (error) message = std::string_view(operation.error->what()).substr(0, kLongestMessage);
  }

  /// Such as "allreduce" or "join".
  std::string action() const;

  SequenceInfo order;
  std::optional<Clock::time_point> ended;
  std::int64_t bytes = 0;
  int root = 0;
  int tensors = 0;
  Collective collective{};
  Control control{};
  ReduceOp op{};
  std::optional<ErrorCode> error;
  /// These three are the first tensor's, if there is one.
  DType dtype{};
  bool on_gpu = false;
  Dims shape;
  std::string name;
  std::string label;
  /// Only meaningful if `error` is set.
  std::string message;
};

/// The spellings that dumps and timelines use.
std::string label_of(const ControllerId& set);
std::string_view name_of(ErrorCode code);

}  // namespace roundel

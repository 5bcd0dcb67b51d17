#include "runtime/ops/recent_operations.h"

#include <algorithm>

#include "base/hash.h"

namespace roundel {
namespace {

// The shapes are too short for a call to memcmp, which std::equal would make.
bool has_shape(const Tensor& tensor, std::span<const std::int64_t> shape) {
  return std::ranges::equal(tensor.shape, shape, [](auto a, auto b) { return a == b; });
}

bool has_name(const Request& request, std::string_view name) {
  return name.empty() ? request.name.empty() : request.name == name;
}

/// Whether nothing else refers to the operation, and it has left no result that would need
/// clearing.
bool is_reusable(const std::shared_ptr<Operation>& operation) {
  if (operation.use_count() != 1) return false;
  std::atomic_thread_fence(std::memory_order_acquire);  // The count is read without an order.
  return operation->stage == Stage::succeeded && !operation->is_cancelled &&
         !operation->non_finite && operation->input_copies.empty();
}

void restart(Operation& operation, const DenseRequest& request) {
  Operand& operand = operation.request.operands[0];
  operand.input.data = const_cast<void*>(request.input);
  if (operand.output) operand.output->data = request.output;
  operation.stage.store(Stage::pending, std::memory_order_relaxed);
  operation.was_input_ready = operation.has_skipped_queue = false;
  operation.received_splits.clear();
  operation.first_seen = {};
  operation.trace = {};
}

}  // namespace

Request to_request(const DenseRequest& dense) {
  Operand operand{{const_cast<void*>(dense.input), dense.dtype, Dims(dense.input_shape)}};
  if (dense.collective != Collective::send) {
    operand.output = Tensor{dense.output, dense.dtype, Dims(dense.output_shape)};
  }
  return {.collective = dense.collective,
          .operands = {std::move(operand)},
          .name = std::string(dense.name),
          .op = dense.op,
          .prescale = dense.prescale,
          .postscale = dense.postscale,
          .root = dense.root,
          .process_set = dense.process_set};
}

std::size_t RecentOperations::slot_of(const DenseRequest& request) {
  std::uint64_t hash = request.name.empty() ? 0 : std::hash<std::string_view>()(request.name);
  const auto add = [&](auto value) { hash = (31 * hash) + static_cast<std::uint64_t>(value); };
  add(request.collective);
  add(request.dtype);
  add(request.op);
  add(request.root);
  add(request.process_set);
  for (const std::int64_t size : request.input_shape) add(size);
  return hash_to_slot(hash, kSlotBits);
}

// A request with null data never counts as a repeat, so that validation decides on it.
bool RecentOperations::Slot::holds(const DenseRequest& request) const {
  if (!operation || !is_reusable(operation)) return false;
  const Request& kept = operation->request;
  const auto& [input, output] = kept.operands[0];
  return kept.collective == request.collective && op == request.op && root == request.root &&
         prescale == request.prescale && postscale == request.postscale &&
         kept.process_set == request.process_set && has_name(kept, request.name) &&
         input.dtype == request.dtype && request.input != nullptr &&
         has_shape(input, request.input_shape) &&
         (!output || (request.output != nullptr && has_shape(*output, request.output_shape)));
}

void RecentOperations::Slot::fill(const DenseRequest& request) {
  operation = std::make_shared<Operation>(to_request(request), Control::none);
  op = request.op;
  root = request.root;
  prescale = request.prescale;
  postscale = request.postscale;
}

RecentOperations::Use::Use(RecentOperations& recent, const DenseRequest& request) {
  Slot& slot = recent.slots_[slot_of(request)];
  if (slot.is_taken.exchange(true, std::memory_order_acquire)) {
    temporary_ = std::make_shared<Operation>(to_request(request), Control::none);
    return;
  }
  is_repeat_ = slot.holds(request);
  try {
    is_repeat_ ? restart(*slot.operation, request) : slot.fill(request);
  } catch (...) {
    slot.is_taken = false;
    throw;
  }
  slot_ = &slot;
}

}  // namespace roundel

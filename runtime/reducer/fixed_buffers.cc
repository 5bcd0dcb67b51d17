#include "runtime/reducer/fixed_buffers.h"

#include <array>
#include <cmath>
#include <cstring>

#include "base/dtype.h"
#include "base/errors.h"
#include "base/layout.h"
#include "collectives/kernels/kernels.h"

namespace roundel {

FixedBuffers::FixedBuffers(const Submitter& submitter, std::vector<Parameter> parameters,
                           bool has_residuals, void* stream)
    : submitter_(submitter), stream_(stream) {
  const Tensor weight{.data = weight_.get(), .dtype = DType::float64};
  entries_.push_back({{"(batch weight)", weight, weight}});
  for (Parameter& parameter : parameters) {
    const Tensor& gradient = parameter.gradient;
    if (gradient.shape != parameter.weights.shape || !is_contiguous(gradient)) {
      reject("the gradient of '{}' must be contiguous, with its weights' shape {}", parameter.name,
             to_string(parameter.weights.shape));
    }
    Entry entry{parameter};
    if (has_residuals && gradient.dtype == DType::float32) {
      const std::int64_t count = element_count(gradient.shape);
      const Buffer both =
          allocate_zeros({nullptr, DType::bfloat16, {2, count}, {}, gradient.device});
      auto* const halves = static_cast<std::uint16_t*>(both.gradient.data);
      entry.residual_memory = both.owner;
      entry.residual = {{halves, DType::bfloat16, {count}, {}, gradient.device},
                        {halves + count, DType::bfloat16, {count}, {}, gradient.device}};
    }
    entries_.push_back(std::move(entry));
  }
}

void FixedBuffers::add_batch_weight(double items) {
  if (!std::isfinite(items) || items < 0) {
    reject("the batch's weight must be finite and not negative, but is {}", items);
  }
  check_not_in_flight(entry_of(kBatchWeight));
  *weight_ = (entry_of(kBatchWeight).is_local ? *weight_ : 0) + items;
}

void FixedBuffers::check_not_in_flight(const Entry& entry) const {
  if (!entry.is_in_flight) return;
  reject("the gradient of '{}' is being reduced; wait for it before the next pass writes to it",
         entry.parameter.name);
}

Tensor FixedBuffers::weights(int index) { return entry_of(index).parameter.weights; }

bool FixedBuffers::mark_ready(int index) {
  Entry& entry = entry_of(index);
  check_not_in_flight(entry);
  entry.is_local = true;
  entry.is_reduced = false;
  is_pass_weighted_ |= index == kBatchWeight;
  (is_pass_weighted_ ? weighting_.has_weighted : weighting_.has_unweighted) = true;
  return true;
}

GradientStore::State FixedBuffers::state(int index) {
  return {.is_local = entry_of(index).is_local, .is_withdrawn = entry_of(index).is_withdrawn};
}

GradientStore::Buffer FixedBuffers::take(int index, bool is_local) {
  Entry& entry = entry_of(index);
  entry.is_in_flight = true;
  Buffer buffer{entry.parameter.gradient, index == kBatchWeight ? weight_ : entry.residual_memory};
  if (is_local) {
    entry.is_local = false;
  } else {
    buffer = entry.spare = allocate_zeros(entry.parameter.gradient);
  }
  if (entry.residual_memory) buffer.residual = &entry.residual;
  return buffer;
}

void FixedBuffers::give_back(int index, bool is_used) {
  Entry& entry = entry_of(index);
  const Buffer spare = std::exchange(entry.spare, {});
  entry.is_in_flight = entry.is_withdrawn = false;
  if (!is_used) return;
  const Tensor& gradient = entry.parameter.gradient;
  if (entry.is_local) {
    if (gradient.device != kCpu) {
      fail(ErrorCode::unsupported,
           "with fixed buffers on a GPU, the passes of '{}' that communicate must be the same on "
           "all ranks",
           entry.parameter.name);
    }
    entry.early_result = spare;
    return;
  }
  if (spare.owner)
    copy(gradient.data, spare.gradient.data, byte_count(gradient.dtype, gradient.shape),
         gradient.device);
  if (const Buffer early = std::exchange(entry.early_result, {}); early.owner) {
    auto* const total = static_cast<std::byte*>(gradient.data);
    const std::array<const std::byte*, 2> parts{static_cast<std::byte*>(early.gradient.data),
                                                total};
    reduce(scalar_type(gradient.dtype), {}, parts,
           element_count(gradient.shape) * scalars_per_element(gradient.dtype), total);
  }
  entry.is_reduced = true;
}

void FixedBuffers::end_reduction(const Outcome& outcome) {
  weighting_ = {};
  if (outcome.is_weighted) reduced_weight_ = *weight_;
}

void FixedBuffers::clear(bool with_reduced) {
  for (Entry& entry : entries_) {
    entry.is_local = false;
    entry.early_result = {};
    entry.is_withdrawn = entry.is_in_flight;
    entry.is_reduced &= !with_reduced;
  }
  weighting_ = {};
}

void FixedBuffers::begin_copy(bool is_source) {
  for (Entry& entry : std::span(entries_).subspan(1))
    entry.is_local = is_source && entry.is_reduced;
}

void FixedBuffers::end_step() {
  for (Entry& entry : entries_) entry.is_reduced = false;
}

GradientStore::Buffer FixedBuffers::allocate_zeros(const Tensor& like) {
  const std::int64_t bytes = byte_count(like.dtype, like.shape);
  Buffer zeros{like};
  if (like.device == kCpu) {
    const auto memory = std::make_shared<std::vector<std::byte>>(bytes);
    zeros.gradient.data = memory->data();
    zeros.owner = memory;
    return zeros;
  }
  constexpr std::int64_t kPinnedBytes = 1 << 20;
  Device& device = submitter_.coordinator().gpu().open(like.device);
  auto* const memory = static_cast<std::byte*>(device.api().allocate(bytes, stream_));
  if (memory == nullptr)
    fail(ErrorCode::out_of_memory, "GPU {} has no room for {} bytes of zeros", like.device, bytes);
  zeros.gradient.data = memory;
  zeros.owner = {memory, [api = device.shared_api(), stream = stream_](void* done) {
                   api->release(done, stream);
                 }};
  if (pinned_zeros_ == nullptr) pinned_zeros_ = device.allocate_pinned(kPinnedBytes);
  for (std::int64_t done = 0; done < bytes; done += kPinnedBytes) {
    copy(memory + done, pinned_zeros_, std::min(kPinnedBytes, bytes - done), like.device);
  }
  return zeros;
}

void FixedBuffers::copy(void* to, const void* from, std::int64_t bytes, int device) {
  if (bytes == 0) return;
  if (device == kCpu) {
    std::memcpy(to, from, bytes);
  } else {
    submitter_.coordinator().gpu().open(device).api().copy(to, from, bytes, stream_);
  }
}

}  // namespace roundel

#include "runtime/reducer/weight_check.h"

#include <algorithm>
#include <string_view>

#include "base/dtype.h"
#include "base/layout.h"

namespace roundel {
namespace {

/// The sizes are in scalars.
constexpr std::int64_t kStepsPerRotation = 32;
constexpr std::int64_t kSmallestWindow = 16 << 10;
/// A GPU's window is copied to the host, so it is capped, and a large model takes more steps.
constexpr std::int64_t kLargestGpuWindow = 256 << 10;
/// Looking a parameter up costs about as much as hashing this many scalars.
constexpr std::int64_t kLookupCost = 1 << 10;

std::uint64_t hash_of(std::span<const std::byte> bytes) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

}  // namespace

void WeightCheck::add(int slot, std::int64_t scalars, bool on_gpu) {
  parameters_.push_back({slot, scalars});
  on_gpu_ |= on_gpu;
}

void WeightCheck::remove(int slot) {
  const auto found = std::ranges::find(parameters_, slot, &Tracked::slot);
  if (found != parameters_.end()) found->scalars = 0;
}

void WeightCheck::reset() {
  finish_copies();
  parameters_.clear();
  checksums_.clear();
  first_new_ = 0;
}

void WeightCheck::hash_new_parameters() {
  finish_copies();
  checksums_.clear();
  for (const auto [slot, scalars] : std::span(parameters_).subspan(first_new_)) {
    for (std::int64_t first = 0; first < scalars; first += kLargestGpuWindow) {
      if (pinned_used_ > 0) finish_copies();
      hash_range(slot, first, std::min(kLargestGpuWindow, scalars - first));
    }
  }
  finish_copies();
  first_new_ = parameters_.size();
}

// A GPU's window is hashed one step after its copy was enqueued. So the host waits for the device
// only if the device is more than a step behind.
void WeightCheck::hash_window(std::int64_t step) {
  checksums_.clear();
  finish_copies();
  std::int64_t total = 0;
  for (const Tracked& each : parameters_) total += each.scalars + kLookupCost;
  if (total == 0) return;
  std::int64_t window = std::max(kSmallestWindow, ceil_div(total, kStepsPerRotation));
  if (on_gpu_) window = std::min(window, kLargestGpuWindow);

  std::int64_t start = step % ceil_div(total, window) * window;
  for (const auto [slot, scalars] : parameters_) {
    const std::int64_t first = std::max<std::int64_t>(start, 0);
    const std::int64_t end = std::min(start + window, scalars);
    if (first < end) hash_range(slot, first, end - first);
    start -= scalars + kLookupCost;
  }
}

void WeightCheck::hash_range(int slot, std::int64_t first, std::int64_t count) {
  const Tensor weights = store_.weights(slot - 1);
  count =
      std::min(count, (element_count(weights.shape) * scalars_per_element(weights.dtype)) - first);
  if (weights.data == nullptr || count <= 0) return;
  if (weights.device != kCpu) return start_copy(slot, weights, first, count);
  const auto* const base = static_cast<const std::byte*>(weights.data);
  const std::size_t size = size_of(scalar_type(weights.dtype));
  if (is_contiguous(weights)) return record(slot, 0, {base + (first * size), count * size});
  std::vector<std::byte> in_order(count * size);
  StridedLayout(weights).gather(base, first, count, in_order.data());
  record(slot, 0, in_order);
}

void WeightCheck::start_copy(int slot, const Tensor& weights, std::int64_t first,
                             std::int64_t count) {
  constexpr std::size_t kPinnedBytes = kLargestGpuWindow * sizeof(double);
  const Dims order = dense_permutation(weights);
  const std::size_t size = size_of(scalar_type(weights.dtype));
  // A model that was moved to the GPU after its first step still has the CPU's larger windows.
  const std::size_t bytes = std::min(count * size, kPinnedBytes - pinned_used_);
  if (bytes == 0 || (order.empty() && !is_contiguous(weights))) return;

  Device& device = submitter_.coordinator().gpu().open(weights.device);
  if (pinned_ == nullptr) pinned_ = device.allocate_pinned(kPinnedBytes);
  void* const stream = store_.stream(weights.device);
  device.api().copy(pinned_ + pinned_used_, static_cast<std::byte*>(weights.data) + (first * size),
                    bytes, stream);
  copied_ = device.record(stream);
  const auto layout = static_cast<std::uint32_t>(hash_of(std::as_bytes(std::span(order))));
  copies_.push_back({{slot, layout, 0}, bytes});
  pinned_used_ += bytes;
}

void WeightCheck::finish_copies() {
  if (copies_.empty()) return;
  submitter_.wait_for_device(copied_);
  const std::byte* next = pinned_;
  for (const auto& [checksum, bytes] : std::exchange(copies_, {})) {
    record(checksum.slot, checksum.layout, {std::exchange(next, next + bytes), bytes});
  }
  pinned_used_ = 0;
}

// Consecutive ranges of one parameter share an entry.
void WeightCheck::record(int slot, std::uint32_t layout, std::span<const std::byte> bytes) {
  if (checksums_.empty() || checksums_.back().slot != slot) checksums_.push_back({slot, layout, 0});
  checksums_.back().value = (checksums_.back().value * 31) + hash_of(bytes);
}

}  // namespace roundel

#include "collectives/cuda/window.h"

#include <algorithm>

namespace roundel {
namespace {

using Regions = std::vector<Packer::Region>;

std::optional<Regions> in_place_regions(const std::vector<Sequence>& sequences) {
  Regions regions;
  bool adjacent = true;
  for (const Sequence& sequence : sequences) {
    std::byte* memory = sequence.address(0, sequence.size());
    if (memory == nullptr && sequence.size() > 0) return std::nullopt;
    if (!regions.empty()) {
      adjacent = adjacent && memory == regions.back().memory + sequence.bytes(regions.back().count);
    }
    regions.push_back({&sequence, 0, sequence.size(), memory});
  }
  return adjacent || !are_even(regions) ? std::optional(regions) : std::nullopt;
}

}  // namespace

std::optional<Window> Window::in_place(const Plan& plan) {
  if (!needs_no_kernel(plan)) return std::nullopt;
  std::optional<Regions> sends = in_place_regions(plan.sends);
  std::optional<Regions> receives = in_place_regions(plan.receives);
  if (!sends || !receives) return std::nullopt;
  // NCCL's sends and receives run at once, so they cannot share memory.
  for (std::size_t member = 0; plan.pattern == Pattern::alltoall && member < sends->size();
       ++member) {
    const Packer::Region& sent = (*sends)[member];
    if (sent.count > 0 && sent.memory == (*receives)[member].memory) return std::nullopt;
  }
  return Window{std::move(*sends), std::move(*receives)};
}

std::int64_t Window::capacity(const Plan& plan, std::int64_t bytes) {
  const std::int64_t parts =
      plan.pattern == Pattern::allreduce ? 1 : std::ssize(plan.sends) + std::ssize(plan.receives);
  constexpr std::int64_t kAlignment = fusion::kAccessBytes;
  return bytes / parts / plan.bytes(1) / kAlignment * kAlignment;
}

Window Window::in_buffer(const Plan& plan, std::int64_t start, std::int64_t length,
                         std::byte* buffer) {
  length = std::min(length, plan.longest - start);
  const auto lay_out = [&](const std::vector<Sequence>& sequences, std::byte* memory) {
    Regions regions;
    for (const Sequence& sequence : sequences) {
      regions.push_back({&sequence, start, sequence.available(start, length), memory});
      memory += plan.bytes(regions.back().count);
    }
    return regions;
  };
  const std::int64_t sent =
      round_up(plan.bytes(length) * std::ssize(plan.sends), fusion::kAccessBytes);
  const std::int64_t receives_at = plan.pattern == Pattern::allreduce ? 0 : sent;
  return {lay_out(plan.sends, buffer), lay_out(plan.receives, buffer + receives_at)};
}

bool are_even(std::span<const Packer::Region> regions) {
  return std::all_of(regions.begin(), regions.end(),
                     [&](const auto& region) { return region.count == regions.front().count; });
}

}  // namespace roundel

// Lays out a plan's data as contiguous memory, which NCCL and the staged algorithms need.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "collectives/cuda/packer.h"

namespace roundel {

/// The same range of positions in all of a plan's sequences, each as contiguous memory.
struct Window {
  /// The whole plan in its tensors' own memory, if NCCL can read and write them directly.
  static std::optional<Window> in_place(const Plan& plan);
  /// How many scalars of each sequence fit into a buffer of `bytes` together.
  static std::int64_t capacity(const Plan& plan, std::int64_t bytes);
  /// Up to `length` scalars of each sequence from `start`, laid out in `buffer`.
  static Window in_buffer(const Plan& plan, std::int64_t start, std::int64_t length,
                          std::byte* buffer);

  std::vector<Packer::Region> sends;
  std::vector<Packer::Region> receives;
};

/// Whether all regions have the same length. In a window, they are then also adjacent.
bool are_even(std::span<const Packer::Region> regions);

}  // namespace roundel

#pragma once

#include <optional>
#include <span>
#include <vector>

#include "collectives/cuda/packer.h"

namespace roundel {

/// The same stretch of all of a plan's sequences, each as contiguous memory.
struct Window {
  /// The whole plan where it lies, if a collective can read and write the tensors themselves.
  static std::optional<Window> in_place(const Plan& plan);
  /// The most scalars of each sequence that fit into a buffer of `bytes` together.
  static std::int64_t capacity(const Plan& plan, std::int64_t bytes);
  /// Up to `length` scalars of each sequence from `start`, laid out in `buffer`.
  static Window in_buffer(const Plan& plan, std::int64_t start, std::int64_t length,
                          std::byte* buffer);

  std::vector<Packer::Stretch> sends;
  std::vector<Packer::Stretch> receives;
};

/// Stretches of one length. Those of a window then also follow each other without gaps.
bool are_even(std::span<const Packer::Stretch> stretches);

}  // namespace roundel

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/reducer/status.h"
#include "runtime/reducer/submitter.h"

namespace roundel {

/// Takes checksums of an optimizer's weights, by which the ranks notice that they have diverged.
///
/// A parameter is covered whole before its first step. After that, each step covers the next window
/// of all weights, so the cost is a small part of one pass over them.
class WeightCheck {
 public:
  WeightCheck(const Submitter& submitter, GradientStore& store)
      : submitter_(submitter), store_(store) {}

  void add(int slot, std::int64_t scalars, bool on_gpu);
  void remove(int slot);
  /// Forgets all parameters.
  void reset();

  bool has_new_parameters() const { return first_new_ < parameters_.size(); }
  void cover_new_parameters();
  void cover_window(std::int64_t step);
  /// The checksums that have not been sent yet.
  std::vector<WeightChecksum> take() { return std::exchange(checksums_, {}); }

 private:
  struct Covered {
    int slot;
    std::int64_t scalars;
  };
  /// A run of a CUDA tensor on its way to `pinned_`.
  struct Copy {
    WeightChecksum checksum;
    std::size_t bytes;
  };

  void cover(int slot, std::int64_t first, std::int64_t count);
  void start_copy(int slot, const Tensor& weights, std::int64_t first, std::int64_t count);
  void finish_copies();
  void record(int slot, std::uint32_t layout, std::span<const std::byte> bytes);

  const Submitter& submitter_;
  GradientStore& store_;
  std::vector<Covered> parameters_;
  std::size_t first_new_ = 0;
  bool on_gpu_ = false;
  std::vector<WeightChecksum> checksums_;

  std::byte* pinned_ = nullptr;
  std::size_t pinned_used_ = 0;
  std::vector<Copy> copies_;
  Event copied_;
};

}  // namespace roundel

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/reducer/status.h"
#include "runtime/reducer/submitter.h"

namespace roundel {

/// Computes checksums of an optimizer's weights, which the ranks compare to detect that they have
/// diverged.
///
/// A parameter is hashed in full before its first step. After that, each step hashes the next
/// window of all weights, so a step costs a small fraction of one pass over them.
class WeightCheck {
 public:
  WeightCheck(const Submitter& submitter, GradientStore& store)
      : submitter_(submitter), store_(store) {}

  void add(int slot, std::int64_t scalars, bool on_gpu);
  void remove(int slot);
  /// Forgets all parameters.
  void reset();

  bool has_new_parameters() const { return first_new_ < parameters_.size(); }
  void hash_new_parameters();
  void hash_window(std::int64_t step);
  /// The checksums that have not been sent yet.
  std::vector<WeightChecksum> take() { return std::exchange(checksums_, {}); }

 private:
  struct Tracked {
    int slot;
    std::int64_t scalars;
  };
  /// A range of a CUDA tensor that is being copied to `pinned_`.
  struct Copy {
    WeightChecksum checksum;
    std::size_t bytes;
  };

  void hash_range(int slot, std::int64_t first, std::int64_t count);
  void start_copy(int slot, const Tensor& weights, std::int64_t first, std::int64_t count);
  void finish_copies();
  void record(int slot, std::uint32_t layout, std::span<const std::byte> bytes);

  const Submitter& submitter_;
  GradientStore& store_;
  std::vector<Tracked> parameters_;
  std::size_t first_new_ = 0;
  bool on_gpu_ = false;
  std::vector<WeightChecksum> checksums_;

  std::byte* pinned_ = nullptr;
  std::size_t pinned_used_ = 0;
  std::vector<Copy> copies_;
  Event copied_;
};

}  // namespace roundel

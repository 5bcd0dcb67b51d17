#pragma once

#include "collectives/cuda/gpu_api.h"
#include "collectives/plan.h"

namespace roundel {

/// The type in which a GPU reduces `dtype`. Integers are widened where NCCL lacks their type, or
/// where scaling or an exact average needs room.
DType gpu_wire_type(DType dtype, const Reduction& reduction, Compression compression);

/// For a path on which the device's own compression cannot run. Only that can reach the residuals.
constexpr Compression nearest_cast(Compression compression) {
  return compression == Compression::int8 ? Compression::bf16 : compression;
}

/// Whether reducing the tensors as they are would give the plan's result.
bool needs_no_kernel(const Plan& plan);
/// The operation to apply to packed values. The kernels do the rest of the plan's arithmetic.
ReduceOp packed_op(const Plan& plan);

/// Launches the fusion kernels for stretches of a plan's sequences, in as few launches as it can.
class Packer {
 public:
  /// `non_finite` is null, or has flags for each of `operands` inputs and then for each result.
  Packer(GpuApi& api, GpuStream stream, const Plan& plan, fusion::Flags* non_finite = nullptr,
         std::size_t operands = 0);

  /// A part of a buffer, and the stretch of a sequence that it holds.
  struct Stretch {
    const Sequence* sequence;
    std::int64_t start;
    std::int64_t count;
    std::byte* memory;
  };

  /// The stretches lie in one buffer, in ascending order.
  void pack(std::span<const Stretch> stretches) const { move(packing_, stretches); }
  void unpack(std::span<const Stretch> stretches) const { move(unpacking_, stretches); }

 private:
  void move(fusion::Treatment treatment, std::span<const Stretch> stretches) const;

  GpuApi& api_;
  GpuStream stream_;
  fusion::Treatment packing_;
  fusion::Treatment unpacking_;
};

}  // namespace roundel

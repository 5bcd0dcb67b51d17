// The kernels that compress and decompress a shard for the stage between hosts. This header also
// compiles for the CPU, where the tests run it.
//
// A thread block (a *tile*) handles one block of the format, with one thread per scalar. Each
// thread computes its sum, the block finds the largest magnitude, and each thread rounds its sum.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "collectives/cuda/fusion.h"
#include "collectives/kernels/int8_format.h"
#include "roundel/request.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): as in fusion.h.

namespace roundel::coding {

inline constexpr std::uint32_t kMaxRuns = 96;

/// A short block takes as much room as a full one.
ROUNDEL_HOST_DEVICE constexpr std::size_t block_bytes(Compression format) {
  return format == Compression::int8 ? kEncodedBlockBytes : kBlockScalars * sizeof(Float16);
}

/// Consecutive blocks of one tensor.
struct Run {
  Feedback feedback;
  std::uint32_t first_block;  ///< Its index in the shard.
  std::uint32_t count;        ///< In scalars.
  std::uint32_t first_tile;   ///< Its index in the launch.
};

enum class Action : std::uint8_t {
  encode,  ///< From `values` to `encoded`.
  sum,     ///< The same for this host's window, after adding the other hosts' partials.
  decode,  ///< From `encoded` to `values`.
};

/// A kernel's arguments. Each of the three arrays has one window for each host.
struct Launch {
  float* values;
  std::byte* encoded;
  const std::byte* partials;
  std::uint32_t window_blocks;
  std::uint32_t hosts;
  std::uint32_t host;
  float scale;  ///< Multiplies the result of `Action::sum`.
  Compression format;
  Action action;
  std::uint32_t run_count = 0;
  std::uint32_t tiles = 0;
  Run runs[kMaxRuns]{};
};
static_assert(sizeof(Launch) <= 4096, "the most that every GPU takes as a kernel's arguments");

/// One thread's work.
class Scalar {
 public:
  ROUNDEL_HOST_DEVICE Scalar(const Launch& launch, std::uint32_t tile, std::uint32_t thread)
      : launch_(launch), thread_(thread) {
    const Run& run = launch.runs[fusion::part_with(launch.runs, launch.run_count, tile)];
    const std::uint32_t index = ((tile - run.first_tile) * kBlockScalars) + thread;
    block_ = run.first_block + (tile - run.first_tile);
    exists_ = index < run.count;
    if (!exists_ || launch.action == Action::decode) return;
    feedback_ = run.feedback.from(index);
    sum_ = value();
    if (feedback_.before != nullptr) sum_ += residual();
    if (launch.action == Action::sum) add_partials();
  }

  ROUNDEL_HOST_DEVICE std::uint32_t magnitude_bits() const {
    return same_bits<std::uint32_t>(sum_) & 0x7fffffffU;
  }

  /// `largest_bits` is the greatest `magnitude_bits` in the block. Only int8 uses it.
  ROUNDEL_HOST_DEVICE void finish(std::uint32_t largest_bits) const {
    if (!exists_) return;
    std::byte* encoded = launch_.encoded + (block_ * block_bytes(launch_.format));
    const float scale = launch_.action == Action::sum ? launch_.scale : 1;
    if (launch_.action == Action::decode) {
      value() = read(encoded);
    } else if (launch_.format == Compression::fp16) {
      reinterpret_cast<Float16*>(encoded)[thread_] = Float16(sum_ * scale);
    } else if (launch_.format == Compression::bf16) {
      reinterpret_cast<BFloat16*>(encoded)[thread_] = BFloat16(sum_ * scale);
    } else {
      write_steps(Int8Scale(largest_bits), scale, encoded);
    }
  }

 private:
  ROUNDEL_HOST_DEVICE float& value() const {
    return launch_.values[(block_ * kBlockScalars) + thread_];
  }
  ROUNDEL_HOST_DEVICE float residual() const {
    return static_cast<float>(*feedback_.before) * feedback_.factor;
  }

  ROUNDEL_HOST_DEVICE float read(const std::byte* encoded) const {
    if (launch_.format == Compression::fp16) {
      return static_cast<float>(reinterpret_cast<const Float16*>(encoded)[thread_]);
    }
    if (launch_.format == Compression::bf16) {
      return static_cast<float>(reinterpret_cast<const BFloat16*>(encoded)[thread_]);
    }
    return static_cast<float>(reinterpret_cast<const std::int8_t*>(encoded)[kStepBytes + thread_]) *
           *reinterpret_cast<const float*>(encoded);
  }

  ROUNDEL_HOST_DEVICE void add_partials() {
    // As on the CPU, the owner rounds its own partial too, so the result is the same for any owner.
    if (launch_.format == Compression::fp16) sum_ = static_cast<float>(Float16(sum_));
    if (launch_.format == Compression::bf16) sum_ = static_cast<float>(BFloat16(sum_));
    for (std::size_t host = 0; host < launch_.hosts; ++host) {
      const std::size_t block = (host * launch_.window_blocks) + (block_ % launch_.window_blocks);
      if (host != launch_.host)
        sum_ += read(launch_.partials + (block * block_bytes(launch_.format)));
    }
  }

  ROUNDEL_HOST_DEVICE void write_steps(const Int8Scale& int8, float scale,
                                       std::byte* encoded) const {
    const float steps = int8.is_finite ? rintf(sum_ * int8.inverse) : 0;
    if (thread_ == 0) *reinterpret_cast<float*>(encoded) = int8.step * scale;
    reinterpret_cast<std::int8_t*>(encoded)[kStepBytes + thread_] = static_cast<std::int8_t>(steps);
    if (feedback_.before == nullptr) return;
    *feedback_.after = BFloat16(int8.is_finite ? sum_ - (steps * int8.step) : residual());
  }

  const Launch& launch_;
  std::uint32_t thread_;
  std::size_t block_;
  bool exists_;
  Feedback feedback_;
  float sum_ = 0;
};

}  // namespace roundel::coding

// NOLINTEND(modernize-avoid-c-arrays)

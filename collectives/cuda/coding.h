// The kernels that compress a shard for its way between hosts. All of it also compiles for the
// host.
//
// A thread block handles one block of the format, with a thread for each scalar. Each thread finds
// its sum, the threads agree on the largest, and each rounds its own.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "collectives/cuda/fusion.h"
#include "collectives/kernels/int8_format.h"
#include "roundel/request.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): as in fusion.h.

namespace roundel::coding {

inline constexpr std::uint32_t kMostRuns = 96;

/// Short blocks take as much room as whole ones.
ROUNDEL_HOST_DEVICE constexpr std::size_t block_bytes(Compression format) {
  return format == Compression::int8 ? kEncodedBlockBytes : kBlockScalars * sizeof(Float16);
}

/// Consecutive blocks of one tensor.
struct Run {
  Feedback feedback;
  std::uint32_t first_block;  ///< In the shard.
  std::uint32_t count;        ///< Of scalars.
  std::uint32_t first_tile;   ///< In the launch.
};

enum class Action : std::uint8_t {
  encode,  ///< From `values` to `encoded`.
  sum,     ///< The same for this host's window, with the other hosts' partials added.
  decode,  ///< From `encoded` to `values`.
};

/// Each of the three arrays has a window for each host.
struct Launch {
  float* values;
  std::byte* encoded;
  const std::byte* partials;
  std::uint32_t window_blocks;
  std::uint32_t hosts;
  std::uint32_t host;
  float scale;  ///< Of a sum.
  Compression format;
  Action action;
  std::uint32_t run_count = 0;
  std::uint32_t tiles = 0;
  Run runs[kMostRuns]{};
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
    if (feedback_.before != nullptr) sum_ += owed();
    if (launch.action == Action::sum) add_partials();
  }

  ROUNDEL_HOST_DEVICE std::uint32_t magnitude_bits() const {
    return same_bits<std::uint32_t>(sum_) & 0x7fffffffU;
  }

  /// Takes the greatest `magnitude_bits` in the block, which only int8 needs.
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
      write_steps(Grid(largest_bits), scale, encoded);
    }
  }

 private:
  ROUNDEL_HOST_DEVICE float& value() const {
    return launch_.values[(block_ * kBlockScalars) + thread_];
  }
  ROUNDEL_HOST_DEVICE float owed() const {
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
    // As on the CPU, a cast rounds every host's partial, so that its owner makes no difference.
    if (launch_.format == Compression::fp16) sum_ = static_cast<float>(Float16(sum_));
    if (launch_.format == Compression::bf16) sum_ = static_cast<float>(BFloat16(sum_));
    for (std::size_t host = 0; host < launch_.hosts; ++host) {
      const std::size_t block = (host * launch_.window_blocks) + (block_ % launch_.window_blocks);
      if (host != launch_.host)
        sum_ += read(launch_.partials + (block * block_bytes(launch_.format)));
    }
  }

  ROUNDEL_HOST_DEVICE void write_steps(const Grid& grid, float scale, std::byte* encoded) const {
    const float steps = grid.is_finite ? rintf(sum_ * grid.inverse) : 0;
    if (thread_ == 0) *reinterpret_cast<float*>(encoded) = grid.step * scale;
    reinterpret_cast<std::int8_t*>(encoded)[kStepBytes + thread_] = static_cast<std::int8_t>(steps);
    if (feedback_.before == nullptr) return;
    *feedback_.after = BFloat16(grid.is_finite ? sum_ - (steps * grid.step) : owed());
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

#include "collectives/kernels/quantize.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "collectives/kernels/float_mode.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collectives/kernels/quantize.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "collectives/kernels/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace roundel::HWY_NAMESPACE {
namespace {

using Floats = Format<float>::Tag;
using Ints = hn::RebindToSigned<Floats>;
using Codes = hn::Rebind<std::int8_t, Floats>;

/// Each block ends in a horizontal reduction that stalls the core, so the hardware does not
/// prefetch far enough by itself. A prefetch past the end of an array is harmless.
template <class Stored>
HWY_INLINE void prefetch_ahead(const void* array, std::size_t index) {
  constexpr std::size_t kScalarsAhead = 3UL * kBlockScalars;
  __builtin_prefetch(static_cast<const Stored*>(array) + index + kScalarsAhead);
}

/// Loads and stores for a block of `count` scalars. A short block reads as if padded with zeros.
template <bool kIsWhole>
struct Block {
  HWY_INLINE std::size_t size() const { return kIsWhole ? kBlockScalars : count; }
  HWY_INLINE std::size_t lanes_at(std::size_t i) const {
    return std::min(hn::Lanes(Floats()), count - i);
  }

  template <class Stored>
  HWY_INLINE auto load(const void* array, std::size_t i) const {
    const std::byte* from = static_cast<const std::byte*>(array) + (i * sizeof(Stored));
    return kIsWhole ? Format<Stored>::load(from) : load_some<Stored>(from, lanes_at(i));
  }
  template <class Stored>
  HWY_INLINE void store(hn::Vec<Floats> value, void* array, std::size_t i) const {
    std::byte* to = static_cast<std::byte*>(array) + (i * sizeof(Stored));
    kIsWhole ? Format<Stored>::store(value, to) : store_some<Stored>(value, to, lanes_at(i));
  }

  HWY_INLINE auto decode(const std::byte* encoded, std::size_t i) const {
    float step = 0;
    std::memcpy(&step, encoded, kStepBytes);
    const auto* codes = reinterpret_cast<const std::int8_t*>(encoded + kStepBytes + i);
    std::array<std::int8_t, kVectorBytes> padded{};
    if (!kIsWhole) std::memcpy(padded.data(), codes, lanes_at(i));
    const auto steps = hn::PromoteTo(Ints(), hn::LoadU(Codes(), kIsWhole ? codes : padded.data()));
    return hn::Mul(hn::ConvertTo(Floats(), steps), hn::Set(Floats(), step));
  }
  HWY_INLINE void encode(hn::Vec<Ints> steps, std::byte* encoded, std::size_t i) const {
    auto* codes = reinterpret_cast<std::int8_t*>(encoded + kStepBytes + i);
    std::array<std::int8_t, kVectorBytes> padded{};
    hn::StoreU(hn::DemoteTo(Codes(), steps), Codes(), kIsWhole ? codes : padded.data());
    if (!kIsWhole) std::memcpy(codes, padded.data(), lanes_at(i));
  }

  std::size_t count;
};

/// Calls `visit(block, index)` for each block.
template <class Visit>
HWY_INLINE void for_each_block(std::size_t count, Visit visit) {
  const std::size_t whole = count / kBlockScalars;
  for (std::size_t index = 0; index < whole; ++index) visit(Block<true>{kBlockScalars}, index);
  if (count % kBlockScalars != 0) visit(Block<false>{count % kBlockScalars}, whole);
}

/// Makes two passes over each block, with the sums in the L1 cache, so memory is read only once.
struct Quantizer {
  template <class Shape>
  HWY_INLINE void operator()(Shape block, std::size_t index) const {
    alignas(kVectorBytes) std::array<float, kBlockScalars> sums;
    const Int8Scale int8 = add(block, index, sums.data());
    const Feedback feedback = job.feedback.from(static_cast<std::int64_t>(index) * kBlockScalars);
    std::byte* encoded = job.encoded + (index * kEncodedBlockBytes);
    const float scaled_step = int8.step * job.scale;
    std::memcpy(encoded, &scaled_step, kStepBytes);
    for (std::size_t i = 0; i < block.size(); i += hn::Lanes(Floats())) {
      const auto sum = hn::Load(Floats(), &sums[i]);
      const auto exact = hn::Mul(sum, hn::Set(Floats(), int8.inverse));
      const auto steps = int8.is_finite ? hn::NearestInt(exact) : hn::Zero(Ints());
      block.encode(steps, encoded, i);
      const auto rounded = hn::ConvertTo(Floats(), steps);
      if (job.decoded != nullptr) {
        block.template store<float>(hn::Mul(rounded, hn::Set(Floats(), scaled_step)),
                                    job.decoded + (index * kBlockScalars * sizeof(float)), i);
      }
      if (feedback.before == nullptr) continue;
      prefetch_ahead<BFloat16>(feedback.after, i);
      const auto error = int8.is_finite
                             ? hn::Sub(sum, hn::Mul(rounded, hn::Set(Floats(), int8.step)))
                             : residual(block, feedback, i);
      block.template store<BFloat16>(error, feedback.after, i);
    }
  }

  template <class Shape>
  HWY_INLINE Int8Scale add(Shape block, std::size_t index, float* sums) const {
    const Feedback feedback = job.feedback.from(static_cast<std::int64_t>(index) * kBlockScalars);
    auto largest = hn::Zero(Ints());
    for (std::size_t i = 0; i < block.size(); i += hn::Lanes(Floats())) {
      auto sum = hn::Zero(Floats());
      if (job.values != nullptr) {
        prefetch_ahead<float>(job.values, (index * kBlockScalars) + i);
        sum = block.template load<float>(job.values + (index * kBlockScalars * sizeof(float)), i);
      }
      if (feedback.before != nullptr) {
        prefetch_ahead<BFloat16>(feedback.before, i);
        sum = hn::Add(sum, residual(block, feedback, i));
      }
      for (const std::byte* addend : job.addends) {
        sum = hn::Add(sum, block.decode(addend + (index * kEncodedBlockBytes), i));
      }
      hn::Store(sum, Floats(), sums + i);
      largest = hn::Max(largest, hn::BitCast(Ints(), hn::Abs(sum)));
    }
    return Int8Scale(hn::GetLane(hn::MaxOfLanes(Ints(), largest)));
  }

  template <class Shape>
  static HWY_INLINE auto residual(Shape block, const Feedback& feedback, std::size_t i) {
    return hn::Mul(block.template load<BFloat16>(feedback.before, i),
                   hn::Set(Floats(), feedback.factor));
  }

  /// A copy, so that the compiler knows that no store can alias it.
  Quantization job;
};

struct Dequantizer {
  template <class Shape>
  HWY_INLINE void operator()(Shape block, std::size_t index) const {
    for (std::size_t i = 0; i < block.size(); i += hn::Lanes(Floats())) {
      prefetch_ahead<float>(floats, (index * kBlockScalars) + i);
      block.template store<float>(block.decode(encoded + (index * kEncodedBlockBytes), i),
                                  floats + (index * kBlockScalars * sizeof(float)), i);
    }
  }

  const std::byte* encoded;
  std::byte* floats;
};

void quantize_blocks(const Quantization& job, std::size_t count) {
  for_each_block(count, Quantizer{job});
}

void dequantize_blocks(const std::byte* encoded, std::size_t count, std::byte* floats) {
  for_each_block(count, Dequantizer{encoded, floats});
}

}  // namespace
}  // namespace roundel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE

namespace roundel {
namespace {

HWY_EXPORT(quantize_blocks);
HWY_EXPORT(dequantize_blocks);

}  // namespace

void quantize(const Quantization& job, std::int64_t count) {
  [[maybe_unused]] const StandardFloatMode mode;
  HWY_DYNAMIC_DISPATCH(quantize_blocks)(job, count);
}

void dequantize(const std::byte* encoded, std::int64_t count, std::byte* floats) {
  [[maybe_unused]] const StandardFloatMode mode;
  HWY_DYNAMIC_DISPATCH(dequantize_blocks)(encoded, count, floats);
}

}  // namespace roundel

#endif

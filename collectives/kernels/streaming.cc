#include "collectives/kernels/streaming.h"

#include <algorithm>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collectives/kernels/streaming.cc"
#include <hwy/foreach_target.h>
// These two must follow foreach_target.h.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace roundel::HWY_NAMESPACE {
namespace {

constexpr std::size_t kLine = 64;

void stream_lines(std::uint8_t* to, const std::uint8_t* from, std::size_t bytes,
                  const std::byte* upcoming) {
  namespace hn = hwy::HWY_NAMESPACE;
  const hn::CappedTag<std::uint8_t, kLine> tag;
  for (std::size_t line = 0; line < bytes; line += kLine) {
    if (upcoming != nullptr) __builtin_prefetch(upcoming + line, 0, 2);
    for (std::size_t at = line; at < line + kLine; at += hn::Lanes(tag)) {
      hn::Stream(hn::LoadU(tag, from + at), tag, to + at);
    }
  }
  hwy::FlushStream();
}

}  // namespace
}  // namespace roundel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE

namespace roundel {
namespace {

HWY_EXPORT(stream_lines);

}  // namespace

void copy_past_cache(std::byte* to, const std::byte* from, std::int64_t bytes,
                     const std::byte* upcoming) {
  constexpr std::int64_t kLine = 64;
  const auto to_next_line =
      static_cast<std::int64_t>(-reinterpret_cast<std::uintptr_t>(to) % kLine);
  const std::int64_t head = std::min(bytes, to_next_line);
  const std::int64_t body = (bytes - head) / kLine * kLine;
  std::memcpy(to, from, head);
  HWY_DYNAMIC_DISPATCH(stream_lines)
  (reinterpret_cast<std::uint8_t*>(to + head), reinterpret_cast<const std::uint8_t*>(from + head),
   body, upcoming);
  std::memcpy(to + head + body, from + head + body, bytes - head - body);
}

}  // namespace roundel

#endif

// A copy with non-temporal stores, for outputs that are too large for the caches.
#pragma once

#include <cstddef>
#include <cstdint>

namespace roundel {

/// Bypassing the caches saves reading the target from memory only to overwrite it. That frees read
/// bandwidth, so as many bytes are prefetched from `upcoming`, unless it is null.
void copy_past_cache(std::byte* to, const std::byte* from, std::int64_t bytes,
                     const std::byte* upcoming);

}  // namespace roundel

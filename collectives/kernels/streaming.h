#pragma once

#include <cstddef>
#include <cstdint>

namespace roundel {

/// A copy that goes past the caches, which saves reading the target from memory only to overwrite
/// it. Memory is then idle in that direction, so as many bytes from `upcoming` are fetched
/// meanwhile, unless that is null.
void copy_past_cache(std::byte* to, const std::byte* from, std::int64_t bytes,
                     const std::byte* upcoming);

}  // namespace roundel

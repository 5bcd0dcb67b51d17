// Lists of stretches of memory, as scatter-gather calls take them.
#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

namespace roundel {

inline std::size_t total_bytes(std::span<const iovec> parts) {
  std::size_t total = 0;
  for (const iovec& part : parts) total += part.iov_len;
  return total;
}

/// Calls `visit(part)` for the `size` bytes that follow the first `skip`.
template <class Visit>
void for_each_part(std::span<const iovec> parts, std::size_t skip, std::size_t size, Visit visit) {
  for (const iovec& part : parts) {
    if (size == 0) return;
    const std::size_t skipped = std::min(skip, part.iov_len);
    const std::size_t length = std::min(size, part.iov_len - skipped);
    if (length > 0) visit(iovec{static_cast<std::byte*>(part.iov_base) + skipped, length});
    skip -= skipped;
    size -= length;
  }
}

inline void copy_from_parts(std::span<const iovec> parts, std::size_t skip,
                            std::span<std::byte> to) {
  for_each_part(parts, skip, to.size(), [&](iovec part) {
    std::memcpy(to.data(), part.iov_base, part.iov_len);
    to = to.subspan(part.iov_len);
  });
}

inline void copy_to_parts(std::span<const std::byte> from, std::span<const iovec> parts,
                          std::size_t skip) {
  for_each_part(parts, skip, from.size(), [&](iovec part) {
    std::memcpy(part.iov_base, from.data(), part.iov_len);
    from = from.subspan(part.iov_len);
  });
}

}  // namespace roundel

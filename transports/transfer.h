#pragma once

#include <cstdint>
#include <vector>

#include "transports/fabric.h"

namespace roundel {

/// A pending send or receive on a stream, which is advanced without blocking.
class Transfer {
 public:
  enum class Direction : std::uint8_t { out, in };

  Transfer(Stream& stream, Direction direction) : stream_(&stream), direction_(direction) {}

  /// Appends a buffer, which must stay valid until the transfer is done.
  Transfer& add(const void* data, std::size_t size) {
    if (size == 0) return *this;
    if (!is_done() &&
        static_cast<std::byte*>(parts_.back().iov_base) + parts_.back().iov_len == data) {
      parts_.back().iov_len += size;
    } else {
      parts_.push_back({const_cast<void*>(data), size});
    }
    return *this;
  }

  bool is_done() const { return parts_.empty(); }

  /// Makes one call on the stream, and returns whether any byte moved.
  bool advance() {
    if (is_done()) return false;
    const std::size_t moved =
        direction_ == Direction::out ? stream_->write(parts_) : stream_->read(parts_);
    auto part = parts_.begin();
    std::size_t rest = moved;
    for (; part != parts_.end() && rest >= part->iov_len; ++part) rest -= part->iov_len;
    if (rest > 0) *part = {static_cast<std::byte*>(part->iov_base) + rest, part->iov_len - rest};
    parts_.erase(parts_.begin(), part);
    return moved > 0;
  }

  /// Advances as far as possible, and returns whether the transfer is done.
  bool finish() {
    while (advance()) {
    }
    return is_done();
  }

 private:
  Stream* stream_;
  Direction direction_;
  std::vector<iovec> parts_;
};

}  // namespace roundel

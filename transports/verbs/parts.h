#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "transports/parts.h"

namespace roundel::verbs {

/// A position in a caller's list of buffers.
class Parts {
 public:
  explicit Parts(std::span<const iovec> parts) : part_(parts.begin()), left_(total_bytes(parts)) {}

  std::size_t left() const { return left_; }
  void gather(char* target, std::size_t size) {
    advance(size, [&](char* own, std::size_t at, std::size_t count) {
      std::memcpy(target + at, own, count);
    });
  }
  void scatter(const char* source, std::size_t size) {
    advance(size, [&](char* own, std::size_t at, std::size_t count) {
      std::memcpy(own, source + at, count);
    });
  }

 private:
  void advance(std::size_t size, auto copy) {
    left_ -= size;
    for (std::size_t at = 0; at < size;) {
      const std::size_t count = std::min(size - at, part_->iov_len - offset_);
      copy(static_cast<char*>(part_->iov_base) + offset_, at, count);
      at += count;
      offset_ += count;
      if (offset_ == part_->iov_len) {
        ++part_;
        offset_ = 0;
      }
    }
  }

  std::span<const iovec>::iterator part_;
  std::size_t offset_ = 0;
  std::size_t left_;
};

}  // namespace roundel::verbs

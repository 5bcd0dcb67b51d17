#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/task.h"

namespace roundel {

/// Where a fixed group of ranks all tell each other something, in steps that they take together.
///
/// In a step, each member fills its outbox, posts it, and reads everyone's once all have arrived.
class ControlChannel {
 public:
  ControlChannel(int rank, int size, std::int64_t capacity)
      : rank_(rank), size_(size), capacity_(capacity) {}
  ControlChannel(const ControlChannel&) = delete;
  ControlChannel& operator=(const ControlChannel&) = delete;
  virtual ~ControlChannel() = default;

  /// This rank's index among the members.
  int rank() const { return rank_; }
  int size() const { return size_; }
  std::int64_t capacity() const { return capacity_; }

  /// The next step's outbox. It may be filled while the last step's posts are still being read.
  virtual std::byte* outbox() = 0;
  virtual void publish(std::int64_t bytes) = 0;
  /// Whether the posted step is complete. It may throw `peer_lost` if it never will be.
  virtual bool arrived() = 0;
  /// Between steps: whether another member has begun the next. Throws like `arrived`.
  virtual bool anyone_posted() = 0;
  /// Valid from a step's arrival until the next post.
  virtual std::span<const std::byte> message(int member) const = 0;

  /// Posts now; awaiting the result waits for the arrival.
  auto step(std::int64_t bytes) {
    publish(bytes);
    return until([this] { return arrived(); });
  }

 private:
  int rank_;
  int size_;
  std::int64_t capacity_;
};

}  // namespace roundel

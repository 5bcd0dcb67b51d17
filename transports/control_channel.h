#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/task.h"

namespace roundel {

/// A repeated allgather of messages among a fixed group of ranks, which proceed in lockstep.
///
/// In each step, every member fills its outbox (the send buffer) and posts it. Once all messages
/// have arrived, it reads them.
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

  /// The outbox for the next step. It may be filled while the last step's messages are being read.
  virtual std::byte* outbox() = 0;
  virtual void publish(std::int64_t bytes) = 0;
  /// Whether all messages of the posted step have arrived. It may throw `peer_lost` if they never
  /// will.
  virtual bool arrived() = 0;
  /// Between steps: whether another member has posted the next step. Throws like `arrived`.
  virtual bool anyone_posted() = 0;
  /// Valid from when the step has arrived until the next post.
  virtual std::span<const std::byte> message(int member) const = 0;

  /// Posts immediately, and returns an awaitable for the step's arrival.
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

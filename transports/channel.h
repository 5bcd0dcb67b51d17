#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/task.h"

namespace roundel {

/// Identifies a channel in the whole job. Channels that share a tag have no member in common,
/// except for those of pairs.
struct ChannelKey {
  static constexpr int kPairUp = 0;    ///< From the lower rank of a pair to the higher.
  static constexpr int kPairDown = 1;  ///< And the other way.
  static constexpr int kFirstFreeTag = 2;
  static constexpr int kTagLimit = 1 << 20;

  int tag = kFirstFreeTag;
  std::vector<int> members;  ///< Ranks of the job, in ascending order.

  bool operator==(const ChannelKey&) const = default;
  bool operator<(const ChannelKey& other) const {
    return tag != other.tag ? tag < other.tag : members < other.members;
  }
};

/// What one member posted, as another sees it.
struct Parcel {
  std::span<const std::byte> common;
  const std::byte* lane = nullptr;
};

/// Moves bytes among a fixed group of ranks, in steps that all of them take together.
///
/// In a step, each member fills its outbox, posts it, and reads the others' parcels once they have
/// arrived. An outbox starts with a common part that everyone gets, followed by one lane for each
/// member. Over shared memory, a parcel points into the sender's outbox and nothing is copied.
class Channel {
 public:
  Channel(int rank, int size) : rank_(rank), size_(size), capacity_(capacity_for(size)) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  virtual ~Channel() = default;

  /// This rank's index among the members.
  int rank() const { return rank_; }
  int size() const { return size_; }
  std::int64_t capacity() const { return capacity_; }

  /// The next step's outbox. It may be filled while the last step's parcels are still being read.
  virtual std::byte* outbox() = 0;
  /// Lanes are `lane_stride` apart. `lane_bytes`, if given, says how much of each is in use.
  virtual void post(std::int64_t common_bytes, std::int64_t lane_stride,
                    std::span<const std::int64_t> lane_bytes) = 0;
  /// Whether the posted step is complete. Throws `peer_lost` if it never will be.
  virtual bool arrived() = 0;
  /// Between steps: whether another member has begun the next. Throws like `arrived`.
  virtual bool anyone_posted() = 0;
  /// Valid from a step's arrival until the next post.
  virtual Parcel parcel(int member) const = 0;

  /// Posts now; awaiting the result waits for the arrival.
  auto step(std::int64_t common_bytes, std::int64_t lane_stride = 0,
            std::span<const std::int64_t> lane_bytes = {}) {
    post(common_bytes, lane_stride, lane_bytes);
    return until([this] { return arrived(); });
  }

 private:
  /// Small enough to stay in cache, and large enough that a step's latency is noise.
  static std::int64_t capacity_for(std::int64_t size) {
    constexpr std::int64_t kPage = 4096;
    return std::max(std::clamp<std::int64_t>(size, 2, 32) * 32 * kPage, size * kPage);
  }

  int rank_;
  int size_;
  std::int64_t capacity_;
};

/// The position of `rank` in a sorted list, or -1.
inline int index_of(std::span<const int> members, int rank) {
  const auto found = std::lower_bound(members.begin(), members.end(), rank);
  return found != members.end() && *found == rank ? static_cast<int>(found - members.begin()) : -1;
}

}  // namespace roundel

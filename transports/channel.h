#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "transports/forum.h"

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

/// A forum in which a member can also address each of the others.
///
/// An outbox starts with a common part that everyone gets, followed by one lane for each member.
/// Over shared memory, a parcel points into the sender's outbox and nothing is copied.
class Channel : public Forum {
 public:
  /// Small enough to stay in cache, and large enough that a step's latency is noise.
  static constexpr std::int64_t kLeastCapacity = 256 << 10;

  Channel(int rank, int size) : Forum(rank, size, capacity_for(size)) {}

  /// A member's lanes begin with the next member's, and end with its own. So both of a pair use the
  /// first, and each can write to cache lines that it has just read.
  int lane_index(int from, int to) const {
    return to > from ? to - from - 1 : to - from - 1 + size();
  }

  /// Lanes are `lane_stride` apart. `lane_bytes`, if given, says how much each member gets.
  virtual void post(std::int64_t common_bytes, std::int64_t lane_stride,
                    std::span<const std::int64_t> lane_bytes) = 0;
  /// Valid from a step's arrival until the next post.
  virtual Parcel parcel(int member) const = 0;
  /// Whether parcels point into the senders' outboxes, so that what is not read costs nothing.
  virtual bool shares_outboxes() const { return false; }

  void publish(std::int64_t bytes) final { post(bytes, 0, {}); }
  std::span<const std::byte> message(int member) const final { return parcel(member).common; }

  using Forum::step;
  auto step(std::int64_t common_bytes, std::int64_t lane_stride,
            std::span<const std::int64_t> lane_bytes = {}) {
    post(common_bytes, lane_stride, lane_bytes);
    return until([this] { return arrived(); });
  }

 private:
  static std::int64_t capacity_for(std::int64_t size) {
    return std::max(std::clamp<std::int64_t>(size, 2, 32) * kLeastCapacity / 2, size * 4096);
  }
};

/// The position of `rank` in a sorted list, or -1.
inline int index_of(std::span<const int> members, int rank) {
  const auto found = std::lower_bound(members.begin(), members.end(), rank);
  return found != members.end() && *found == rank ? static_cast<int>(found - members.begin()) : -1;
}

}  // namespace roundel

#include "transports/shm/shm_channel.h"

#include <cstring>

#include "base/failure.h"
#include "base/layout.h"
#include "transports/local_buffer.h"

namespace roundel {
namespace {

constexpr std::size_t kTinyBytes = 48;

struct PostSizes {
  std::uint32_t common_bytes;
  std::uint32_t lane_stride;

  bool is_tiny() const { return lane_stride == 0 && common_bytes <= kTinyBytes; }
};

/// The cache line that announces a post. A tiny post rides in it, and costs readers one miss.
struct alignas(128) Notice {
  std::atomic<std::uint64_t> step;
  PostSizes sizes;
  std::array<std::byte, kTinyBytes> tiny;
};

/// Each member has two outboxes and uses them in turn. A member that posts step k has finished
/// reading step k - 1, so once step k has arrived, the outbox of k - 1 is free for k + 1.
///
/// The mapping holds a count of members that have closed, then all notices, then all outboxes.
class ShmChannel final : public Channel {
 public:
  ShmChannel(const SharedSegment& machine, const ChannelKey& key)
      : Channel(index_of(key.members, machine.topology().rank),
                static_cast<int>(key.members.size())),
        segment_(machine),
        members_(key.members),
        outboxes_start_(round_up((1 + (2L * size())) * std::int64_t{sizeof(Notice)}, 4096)),
        mapping_(machine.map_channel(key, outboxes_start_ + (2L * size() * capacity()))) {
    for (const int member : members_) presences_.push_back(&machine.presence(member));
    // Two members that trade outboxes use all four alike, so half on each node suits them too.
    place_locally({outbox_of(rank(), 0), static_cast<std::size_t>(2 * capacity())});
  }

  ~ShmChannel() override {
    if (++*mapping_.at<std::atomic<int>>(0) == size()) mapping_.discard();
  }

  std::byte* outbox() override { return outbox_of(rank(), step_ + 1); }

  void post(std::int64_t common_bytes, std::int64_t lane_stride,
            std::span<const std::int64_t> /*lane_bytes*/) override {
    // A peer that polls takes the notice's line away, so it is written once and never read here.
    own_ = {static_cast<std::uint32_t>(common_bytes), static_cast<std::uint32_t>(lane_stride)};
    Notice& notice = notice_of(rank(), ++step_);
    if (own_.is_tiny()) std::memcpy(notice.tiny.data(), outbox_of(rank(), step_), kTinyBytes);
    notice.sizes = own_;
    notice.step.store(step_, std::memory_order_release);
    // Ringing waits for that store to land. The peers' lines can be on their way meanwhile.
    for (int member = 0; member < size(); ++member) __builtin_prefetch(&notice_of(member, step_));
    Doorbell::fence();
    for (int member = 0; member < size(); ++member) {
      if (member != rank()) presences_[member]->doorbell.ring();
    }
    awaited_ = 0;
  }

  bool arrived() override {
    while (awaited_ < size() && (awaited_ == rank() || has_posted(awaited_, step_))) ++awaited_;
    if (awaited_ == size()) return true;
    // A later member may have left for good while this one is only slow.
    for (int member = awaited_ + 1; member < size(); ++member) {
      if (presences_[member]->departed) has_posted(member, step_);
    }
    return false;
  }

  bool anyone_posted() override {
    for (int member = 0; member < size(); ++member) {
      if (member != rank() && has_posted(member, step_ + 1)) return true;
    }
    return false;
  }

  Parcel parcel(int member) const override {
    const Notice& notice = notice_of(member, step_);
    const PostSizes sizes = member == rank() ? own_ : notice.sizes;
    const bool is_in_notice = member != rank() && sizes.is_tiny();
    const std::byte* start = is_in_notice ? notice.tiny.data() : outbox_of(member, step_);
    const std::size_t lane =
        sizes.common_bytes + (std::size_t{sizes.lane_stride} * lane_index(member, rank()));
    return {{start, sizes.common_bytes}, start + lane};
  }

  bool shares_outboxes() const override { return true; }

 private:
  static std::int64_t slot(int member, std::uint64_t step) {
    return (2L * member) + static_cast<std::int64_t>(step % 2);
  }
  Notice& notice_of(int member, std::uint64_t step) const {
    return mapping_.at<Notice>(0)[1 + slot(member, step)];
  }
  /// Two members trade outboxes, so that each writes to the lines that it has just read. Those are
  /// in its cache already, whereas its own old outbox would have to be fetched back line by line.
  std::byte* outbox_of(int member, std::uint64_t step) const {
    if (trades_ && step / 2 % 2 == 1) member = 1 - member;
    return mapping_.at<std::byte>(outboxes_start_ + (slot(member, step) * capacity()));
  }

  bool has_posted(int member, std::uint64_t step) const {
    // Read first: whatever a rank posted, it posted before it left.
    const bool departed = presences_[member]->departed;
    if (notice_of(member, step).step.load() == step) return true;
    if (departed) throw error_of(segment_.exit_notice_of(members_[member]).cause);
    return false;
  }

  const SharedSegment& segment_;
  std::vector<int> members_;
  std::vector<Presence*> presences_;
  std::int64_t outboxes_start_;
  Mapping mapping_;
  bool trades_ = size() == 2;
  PostSizes own_{};
  std::uint64_t step_ = 0;
  int awaited_ = 0;
};

}  // namespace

std::unique_ptr<Channel> open_shm_channel(const SharedSegment& machine, const ChannelKey& key) {
  return std::make_unique<ShmChannel>(machine, key);
}

}  // namespace roundel

#include "control/health/shm_status_store.h"

#include <mutex>

namespace roundel {
namespace {

/// A seqlock protects each entry, since a frozen writer would hold a real lock forever. `version`
/// is odd during a write, so a reader can tell whether its copy is consistent.
struct ShmEntry {
  std::atomic<std::uint64_t> version;
  std::atomic<std::size_t> length;
  std::array<char, StatusStore::kMaxEntryBytes> text;
};

using UpdateCounts = std::array<std::atomic<std::uint64_t>, kTopics>;

class ShmStatusStore final : public StatusStore {
 public:
  explicit ShmStatusStore(const SharedSegment& segment)
      : self_(segment.topology().rank),
        mapping_(segment.map_status_store(offset_of(Topic{}, segment.topology().size()))) {}

  void post(Topic topic, std::string_view entry) override {
    const std::scoped_lock lock(mutex_);
    ShmEntry& own = *mapping_.at<ShmEntry>(offset_of(topic, self_));
    ++own.version;
    std::atomic_thread_fence(std::memory_order_release);  // Publish the odd version first.
    own.length = entry.copy(own.text.data(), own.text.size());
    ++own.version;
    ++update_count_of(topic);
  }

  std::string read(Topic topic, int rank) const override {
    // The lock is only for ThreadSanitizer, which does not understand the seqlock.
    const std::scoped_lock lock(mutex_);
    const ShmEntry& shared = *mapping_.at<ShmEntry>(offset_of(topic, rank));
    for (int tries = 0; tries < kMaxTries; ++tries, std::this_thread::yield()) {
      const std::uint64_t version = shared.version;
      std::string entry(shared.text.data(), shared.length);
      std::atomic_thread_fence(std::memory_order_acquire);
      if (version % 2 == 0 && shared.version == version) return entry;
    }
    return "";
  }

  std::uint64_t update_count(Topic topic) const override { return update_count_of(topic); }

 private:
  static constexpr int kMaxTries = 100;

  static std::int64_t offset_of(Topic topic, std::int64_t rank) {
    const std::int64_t index = (rank * kTopics) + static_cast<int>(topic);
    return std::int64_t{sizeof(UpdateCounts)} + (index * std::int64_t{sizeof(ShmEntry)});
  }
  std::atomic<std::uint64_t>& update_count_of(Topic topic) const {
    return (*mapping_.at<UpdateCounts>(0))[static_cast<int>(topic)];
  }

  int self_;
  Mapping mapping_;
  mutable std::mutex mutex_;
};

}  // namespace

std::unique_ptr<StatusStore> open_shm_status_store(const SharedSegment& segment) {
  return std::make_unique<ShmStatusStore>(segment);
}

}  // namespace roundel

#include "control/health/shm_status_store.h"

#include <mutex>

namespace roundel {
namespace {

/// Processes share no lock, which a frozen writer would hold for ever. A reader sees from
/// `version`, which is odd during a write, whether what it copied is whole.
struct PinnedNote {
  std::atomic<std::uint64_t> version;
  std::atomic<std::size_t> length;
  std::array<char, StatusStore::kLongestNote> text;
};

using Editions = std::array<std::atomic<std::uint64_t>, kTopics>;

class ShmStatusStore final : public StatusStore {
 public:
  explicit ShmStatusStore(const SharedSegment& machine)
      : self_(machine.topology().rank),
        mapping_(machine.map_status_store(offset_of(Topic{}, machine.topology().size()))) {}

  void post(Topic topic, std::string_view note) override {
    const std::scoped_lock lock(mutex_);
    PinnedNote& own = *mapping_.at<PinnedNote>(offset_of(topic, self_));
    ++own.version;
    std::atomic_thread_fence(std::memory_order_release);  // The odd version shows before the text.
    own.length = note.copy(own.text.data(), own.text.size());
    ++own.version;
    ++edition_of(topic);
  }

  std::string read(Topic topic, int rank) const override {
    // Needless but for ThreadSanitizer, which does not understand `version`.
    const std::scoped_lock lock(mutex_);
    const PinnedNote& pinned = *mapping_.at<PinnedNote>(offset_of(topic, rank));
    for (int tries = 0; tries < kMostTries; ++tries, std::this_thread::yield()) {
      const std::uint64_t version = pinned.version;
      std::string note(pinned.text.data(), pinned.length);
      std::atomic_thread_fence(std::memory_order_acquire);
      if (version % 2 == 0 && pinned.version == version) return note;
    }
    return "";
  }

  std::uint64_t edition(Topic topic) const override { return edition_of(topic); }

 private:
  static constexpr int kMostTries = 100;

  static std::int64_t offset_of(Topic topic, std::int64_t rank) {
    const std::int64_t index = (rank * kTopics) + static_cast<int>(topic);
    return std::int64_t{sizeof(Editions)} + (index * std::int64_t{sizeof(PinnedNote)});
  }
  std::atomic<std::uint64_t>& edition_of(Topic topic) const {
    return (*mapping_.at<Editions>(0))[static_cast<int>(topic)];
  }

  int self_;
  Mapping mapping_;
  mutable std::mutex mutex_;
};

}  // namespace

std::unique_ptr<StatusStore> open_shm_status_store(const SharedSegment& machine) {
  return std::make_unique<ShmStatusStore>(machine);
}

}  // namespace roundel

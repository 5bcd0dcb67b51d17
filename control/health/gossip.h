#pragma once

#include <array>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "control/health/status_store.h"

namespace roundel {

/// A `StatusStore` replicated by gossip: each rank keeps a copy, and forwards new entries to its
/// heartbeat peers.
class Gossip final : public StatusStore {
 public:
  /// `on_post` must cause `updates_since` to be called again.
  Gossip(int rank, int size, std::function<void()> on_post)
      : rank_(rank), size_(size), on_post_(std::move(on_post)) {}

  void post(Topic topic, std::string_view entry) override;
  std::string read(Topic topic, int rank) const override;
  std::uint64_t update_count(Topic topic) const override;

  /// Each entry is stamped with a local counter when it arrives.
  std::uint64_t last_stamp() const;
  /// Returns a message for each current entry that is newer than `stamp`, and advances `stamp`.
  std::vector<std::string> updates_since(std::uint64_t& stamp) const;
  void add_message(std::string_view message);

 private:
  using Key = std::pair<Topic, int>;
  struct Entry {
    std::uint64_t version = 0;
    std::uint64_t stamp = 0;
    std::string text;
  };

  void store(const Key& key, std::uint64_t version, std::string_view text);

  int rank_;
  int size_;
  std::function<void()> on_post_;
  mutable std::mutex mutex_;
  std::map<Key, Entry> entries_;
  std::map<std::uint64_t, Key> by_stamp_;
  std::uint64_t last_stamp_ = 0;
  std::array<std::uint64_t, kTopics> update_counts_{};
};

}  // namespace roundel

#pragma once

#include <array>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "control/health/status_store.h"

namespace roundel {

/// A board of which each rank keeps a copy, and passes what is new to it on to its neighbours.
class Gossip final : public StatusStore {
 public:
  /// `on_post` must see to it that `news_since` is asked again.
  Gossip(int rank, int size, std::function<void()> on_post)
      : rank_(rank), size_(size), on_post_(std::move(on_post)) {}

  void post(Topic topic, std::string_view note) override;
  std::string read(Topic topic, int rank) const override;
  std::uint64_t edition(Topic topic) const override;

  /// Notes are stamped in the order of their arrival.
  std::uint64_t last_stamp() const;
  /// The messages for the current notes with a later stamp. It moves `stamp` past them.
  std::vector<std::string> news_since(std::uint64_t& stamp) const;
  void hear(std::string_view message);

 private:
  using Key = std::pair<Topic, int>;
  struct Note {
    std::uint64_t version = 0;
    std::uint64_t stamp = 0;
    std::string text;
  };

  void keep(const Key& key, std::uint64_t version, std::string_view text);

  int rank_;
  int size_;
  std::function<void()> on_post_;
  mutable std::mutex mutex_;
  std::map<Key, Note> notes_;
  std::map<std::uint64_t, Key> by_stamp_;
  std::uint64_t last_stamp_ = 0;
  std::array<std::uint64_t, kTopics> editions_{};
};

}  // namespace roundel

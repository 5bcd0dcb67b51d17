#include "control/health/gossip.h"

#include "base/errors.h"
#include "base/wire.h"

namespace roundel {

void Gossip::post(Topic topic, std::string_view entry) {
  {
    const std::scoped_lock lock(mutex_);
    const Key key{topic, rank_};
    store(key, entries_[key].version + 1, entry);
  }
  on_post_();
}

void Gossip::add_message(std::string_view message) {
  Reader reader(message);
  const Key key{reader.get<Topic>(), reader.get<int>()};
  if (static_cast<int>(key.first) >= kTopics || key.second < 0 || key.second >= size_) {
    fail(ErrorCode::system, "a peer's note makes no sense");
  }
  const auto version = reader.get<std::uint64_t>();
  const std::scoped_lock lock(mutex_);
  if (version > entries_[key].version) store(key, version, reader.get_text());
}

void Gossip::store(const Key& key, std::uint64_t version, std::string_view text) {
  Entry& entry = entries_[key];
  by_stamp_.erase(entry.stamp);
  entry = {version, ++last_stamp_, std::string(text.substr(0, kMaxEntryBytes))};
  by_stamp_[entry.stamp] = key;
  ++update_counts_[static_cast<int>(key.first)];
}

std::string Gossip::read(Topic topic, int rank) const {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find({topic, rank});
  return found != entries_.end() ? found->second.text : "";
}

std::uint64_t Gossip::update_count(Topic topic) const {
  const std::scoped_lock lock(mutex_);
  return update_counts_[static_cast<int>(topic)];
}

std::uint64_t Gossip::last_stamp() const {
  const std::scoped_lock lock(mutex_);
  return last_stamp_;
}

std::vector<std::string> Gossip::updates_since(std::uint64_t& stamp) const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> updates;
  for (auto next = by_stamp_.upper_bound(stamp); next != by_stamp_.end(); ++next) {
    const auto& [topic, rank] = next->second;
    const Entry& entry = entries_.at(next->second);
    updates.push_back(
        Writer().put(topic).put(rank).put(entry.version).put_text(entry.text).bytes());
  }
  stamp = last_stamp_;
  return updates;
}

}  // namespace roundel

#include "control/health/gossip.h"

#include "base/errors.h"
#include "base/wire.h"

namespace roundel {

void Gossip::post(Topic topic, std::string_view note) {
  {
    const std::scoped_lock lock(mutex_);
    const Key key{topic, rank_};
    keep(key, notes_[key].version + 1, note);
  }
  on_post_();
}

void Gossip::hear(std::string_view message) {
  Reader reader(message);
  const Key key{reader.get<Topic>(), reader.get<int>()};
  if (static_cast<int>(key.first) >= kTopics || key.second < 0 || key.second >= size_) {
    fail(ErrorCode::system, "a peer's note makes no sense");
  }
  const auto version = reader.get<std::uint64_t>();
  const std::scoped_lock lock(mutex_);
  if (version > notes_[key].version) keep(key, version, reader.get_text());
}

void Gossip::keep(const Key& key, std::uint64_t version, std::string_view text) {
  Note& note = notes_[key];
  by_stamp_.erase(note.stamp);
  note = {version, ++last_stamp_, std::string(text.substr(0, kLongestNote))};
  by_stamp_[note.stamp] = key;
  ++editions_[static_cast<int>(key.first)];
}

std::string Gossip::read(Topic topic, int rank) const {
  const std::scoped_lock lock(mutex_);
  const auto found = notes_.find({topic, rank});
  return found != notes_.end() ? found->second.text : "";
}

std::uint64_t Gossip::edition(Topic topic) const {
  const std::scoped_lock lock(mutex_);
  return editions_[static_cast<int>(topic)];
}

std::uint64_t Gossip::last_stamp() const {
  const std::scoped_lock lock(mutex_);
  return last_stamp_;
}

std::vector<std::string> Gossip::news_since(std::uint64_t& stamp) const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> news;
  for (auto next = by_stamp_.upper_bound(stamp); next != by_stamp_.end(); ++next) {
    const auto& [topic, rank] = next->second;
    const Note& note = notes_.at(next->second);
    news.push_back(Writer().put(topic).put(rank).put(note.version).put_text(note.text).bytes());
  }
  stamp = last_stamp_;
  return news;
}

}  // namespace roundel

#include "runtime/negotiation/digest.h"
#include "base/errors.h"

namespace roundel {

// Members usually announce prefixes of the same sequence, and then no lookup is needed. Anything
// after the known announcements must be new, since no member repeats an announcement.
void Digest::add(std::span<const AnnouncementGroup> groups) {
  bool is_in_step = true;
  std::size_t next = 0;
  for (const auto& [sender, members, announcements] : groups) {
    for (std::string_view rest = announcements; !rest.empty();) {
      std::string_view one = rest;
      Announcement::take(rest);
      one.remove_suffix(rest.size());
      is_in_step = is_in_step && (next == size() || counts_[next].announcements == one);
      const std::size_t place = is_in_step ? next++ : find(one);
      if (place == size()) counts_.push_back({sender, 0, one});
      counts_[place].members += members;
    }
  }
}

std::size_t Digest::find(std::string_view announcement) {
  for (std::size_t place = places_.size(); place < size(); ++place) {
    places_.emplace(counts_[place].announcements, place);
  }
  const auto found = places_.find(announcement);
  return found != places_.end() ? found->second : size();
}

std::string Digest::encode() const {
  Writer writer;
  std::string run;
  for (std::size_t place = 0; place < size(); ++place) {
    const AnnouncementGroup& count = counts_[place];
    run += count.announcements;
    const bool goes_on = place + 1 < size() && counts_[place + 1].sender == count.sender &&
                         counts_[place + 1].members == count.members;
    if (goes_on) continue;
    writer.put(count.sender).put(count.members).put_text(run);
    run.clear();
  }
  return writer.bytes();
}

std::vector<AnnouncementGroup> Digest::decode(std::string_view encoded, int members) {
  std::vector<AnnouncementGroup> groups;
  for (Reader reader(encoded); !reader.done();) {
    const AnnouncementGroup one{reader.get<int>(), reader.get<int>(), reader.get_text()};
    if (one.sender < 0 || one.sender >= members || one.members < 1 || one.members > members) {
      fail(ErrorCode::system, "a peer's announcements make no sense");
    }
    groups.push_back(one);
  }
  return groups;
}

}  // namespace roundel

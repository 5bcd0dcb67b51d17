#pragma once

#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/negotiation/announcement.h"

namespace roundel {

/// Merges the announcements of many members for sending between hosts. It holds each distinct
/// announcement once, with a count, in order of first appearance. So its size depends on the number
/// of operations, and not on the number of members.
class Digest {
 public:
  /// Adds the announcements of one member or of another digest. Their bytes must outlive the
  /// digest.
  void add(std::span<const AnnouncementGroup> groups);
  /// How many different announcements it has.
  std::size_t size() const { return counts_.size(); }

  std::string encode() const;
  /// Throws if a member's index or a count does not fit a set of `members` ranks.
  static std::vector<AnnouncementGroup> decode(std::string_view encoded, int members);

 private:
  /// An announcement's index in `counts_`, or `size()` if it is new.
  std::size_t find(std::string_view announcement);

  /// Each element holds a single announcement.
  std::vector<AnnouncementGroup> counts_;
  /// Indexes a prefix of `counts_`. It is filled only when members differ in their order.
  std::unordered_map<std::string_view, std::size_t> places_;
};

}  // namespace roundel

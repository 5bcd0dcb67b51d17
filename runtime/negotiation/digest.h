#pragma once

#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/negotiation/announcement.h"

namespace roundel {

/// The announcements of many members, each once and with a count, in the order in which they first
/// appear. Its length follows the number of operations, and not that of the members.
class Digest {
 public:
  /// Adds those of one member or of another digest. Their bytes must outlive this.
  void add(std::span<const Statement> statements);
  /// How many different announcements it has.
  std::size_t size() const { return counts_.size(); }

  std::string encode() const;
  /// Throws if it speaks of more than that many members.
  static std::vector<Statement> decode(std::string_view encoded, int members);

 private:
  /// Where an announcement is in `counts_`, or `size()`.
  std::size_t find(std::string_view announcement);

  /// Each has one announcement.
  std::vector<Statement> counts_;
  /// Of the first in `counts_`. It is filled only when members differ in their order.
  std::unordered_map<std::string_view, std::size_t> places_;
};

}  // namespace roundel

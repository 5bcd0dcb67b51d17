// What the members of a team tell each other in a round.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "base/wire.h"

namespace roundel {

/// That a member has submitted an operation. Members that submit the same one write the same
/// bytes, so their announcements can be counted without being understood.
struct Announcement {
  /// In place of an id: the whole signature follows.
  static constexpr std::uint32_t kSpelledOut = 0xffffffff;
  /// In place of an id: a member that has joined lists the names that it still has open.
  static constexpr std::uint32_t kReminder = 0xfffffffe;
  /// In place of an id: the name of an operation, and a member's note for it. See `Notes`.
  static constexpr std::uint32_t kNote = 0xfffffffd;
  /// Its id and use, which are all of one that has no text.
  using Head = std::array<std::uint32_t, 2>;
  static constexpr std::size_t kShort = sizeof(Head);

  /// Takes the first off a list.
  static Announcement take(std::string_view& list) {
    Reader reader(list);
    Announcement first{reader.get<std::uint32_t>(), reader.get<std::uint32_t>()};
    if (first.has_text()) first.text = reader.get_text();
    list.remove_prefix(first.has_text() ? first.text.end() - list.begin() : kShort);
    return first;
  }
  void write(Writer& writer) const {
    writer.put(Head{id, use});
    if (has_text()) writer.put_text(text);
  }
  bool has_text() const { return id >= kNote; }

  /// The signature's, in the cache.
  std::uint32_t id;
  /// Which use of its name this is, modulo 2^32. A join or a reminder has its member here instead,
  /// which keeps it apart from the others'.
  std::uint32_t use;
  std::string_view text{};
};

/// Announcements, each of which that many members have made.
struct Statement {
  /// One of those members, for error messages.
  int witness;
  int members;
  std::string_view announcements;
};

}  // namespace roundel

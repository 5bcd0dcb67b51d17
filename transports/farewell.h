#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "base/wire.h"
#include "transports/channel.h"

namespace roundel {

/// How many rounds a rank has completed in each of its teams.
class Attendance {
 public:
  std::uint64_t& operator[](const ChannelKey& team) { return rounds_[id_of(team)]; }
  std::uint64_t rounds_in(const ChannelKey& team) const {
    const auto found = rounds_.find(id_of(team));
    return found != rounds_.end() ? found->second : 0;
  }

  void write(Writer& writer) const {
    for (const auto& [id, rounds] : rounds_) writer.put(id.first).put(id.second).put(rounds);
  }
  void read(Reader& reader) {
    while (!reader.done()) {
      const Id id{reader.get<int>(), reader.get<int>()};
      rounds_[id] = reader.get<std::uint64_t>();
    }
  }

 private:
  using Id = std::pair<int, int>;

  /// Only pairs share a tag, and those of one rank differ in their other end.
  static Id id_of(const ChannelKey& team) {
    return {team.tag, team.members.front() + team.members.back()};
  }

  std::map<Id, std::uint64_t> rounds_;
};

/// The news that a rank is gone. It may overtake that rank's data, so it says how far it had come.
struct Farewell {
  std::string encode() const {
    Writer writer;
    writer.put(rank).put<std::uint8_t>(is_death ? 1 : 0).put_text(reason).put(is_stall ? 1 : 0);
    writer.put_text(circumstance);
    attendance.write(writer);
    return writer.bytes();
  }
  static Farewell decode(std::string_view bytes) {
    Reader reader(bytes);
    Farewell farewell{reader.get<int>(), reader.get<std::uint8_t>() != 0,
                      std::string(reader.get_text())};
    farewell.is_stall = reader.get<int>() != 0;
    farewell.circumstance = reader.get_text();
    farewell.attendance.read(reader);
    return farewell;
  }

  int rank = 0;
  /// Whether the cause is a rank that could not say farewell itself.
  bool is_death = false;
  /// Empty after a clean exit.
  std::string reason{};
  Attendance attendance{};
  /// Whether the cause is a wait that cannot end, which is no one rank's fault.
  bool is_stall = false;
  /// What is known about a clean exit, such as "while handling KeyError".
  std::string circumstance{};
};

}  // namespace roundel

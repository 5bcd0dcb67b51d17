#include "runtime/watchdog/standing.h"

#include <algorithm>

#include "base/wire.h"

namespace roundel {
namespace {

template <class Items, class Put>
void put_each(Writer& writer, const Items& items, Put put) {
  writer.put(static_cast<std::uint32_t>(items.size()));
  for (const auto& item : items) put(item);
}

template <class Get>
void get_each(Reader& reader, Get get) {
  for (auto left = reader.get<std::uint32_t>(); left > 0; --left) get();
}

Seat read_seat(Reader& reader) {
  Seat seat{.team = reader.get<TeamId>(),
            .rounds = reader.get<std::uint64_t>(),
            .phase = reader.get<Phase>(),
            .count = reader.get<std::uint64_t>()};
  get_each(reader, [&] {
    const int first = reader.get<int>();
    for (int rank = first, last = reader.get<int>(); rank <= last; ++rank) {
      seat.members.push_back(rank);
    }
  });
  get_each(reader, [&] { seat.operations.emplace_back(reader.get_text()); });
  return seat;
}

}  // namespace

std::vector<std::pair<int, int>> runs_of(std::span<const int> ranks) {
  std::vector<std::pair<int, int>> runs;
  for (const int rank : ranks) {
    if (runs.empty() || runs.back().second + 1 != rank) runs.emplace_back(rank, rank);
    runs.back().second = rank;
  }
  return runs;
}

std::string Standing::encode() const {
  if (seats.empty()) return "";
  Writer writer;
  writer.put(other_threads).put(mood);
  put_each(writer, vigils, [&](const Vigil& vigil) {
    writer.put_text(vigil.operation).put(vigil.team).put_text(vigil.location);
  });
  put_each(writer, seats, [&](const Seat& seat) {
    writer.put(seat.team).put(seat.rounds).put(seat.phase).put(seat.count);
    put_each(writer, runs_of(seat.members),
             [&](auto run) { writer.put(run.first).put(run.second); });
    put_each(writer, seat.operations, [&](const std::string& label) { writer.put_text(label); });
  });
  return writer.bytes();
}

std::optional<Standing> Standing::decode(std::string_view note) {
  if (note.empty()) return std::nullopt;
  try {
    Reader reader(note);
    Standing standing{.other_threads = reader.get<int>(), .mood = reader.get<Mood>()};
    get_each(reader, [&] {
      standing.vigils.push_back(
          {std::string(reader.get_text()), reader.get<TeamId>(), std::string(reader.get_text())});
    });
    get_each(reader, [&] { standing.seats.push_back(read_seat(reader)); });
    return standing;
  } catch (const Error&) {
    return std::nullopt;
  }
}

const Seat* Standing::seat_in(const TeamId& team) const {
  const auto found = std::ranges::find(seats, team, &Seat::team);
  return found != seats.end() ? &*found : nullptr;
}

}  // namespace roundel

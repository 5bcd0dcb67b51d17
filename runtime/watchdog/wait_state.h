#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transports/channel.h"

namespace roundel {

/// Where a member is in its team's next round.
enum class Phase : std::uint8_t {
  absent,     ///< It has nothing open, and the round cannot end without it.
  preparing,  ///< It has something that it is yet to announce.
  listening,  ///< It has announced everything, and takes part once another begins.
  posted,
  transferring,
};

struct ControllerId {
  static ControllerId of(const ChannelKey& key) {
    return {key.tag, key.members.front(), key.members.back()};
  }
  auto operator<=>(const ControllerId&) const = default;

  int tag = 0;
  int first = 0;
  int last = 0;
};

/// A rank's place in one of its teams.
struct Stance {
  std::vector<int> members() const;

  ControllerId controller;
  std::uint64_t rounds = 0;
  Phase phase = Phase::absent;
  /// The members, only if it has operations open. Every rank holds every rank's stances, so a
  /// plain list would grow with the square of the job.
  std::vector<std::pair<int, int>> member_runs{};
  /// The labels of the oldest, and how many there are in all.
  std::vector<std::string> operations{};
  std::uint64_t count = 0;
};

/// A thread that is blocked.
struct BlockedThread {
  std::string operation;
  ControllerId controller;
  std::string location;
};

/// What a rank that has been waiting for a while tells the others.
struct WaitState {
  /// So that, of all who wait for a slow rank, one gives the warning.
  enum class Mood : std::uint8_t { patient, overdue, has_warned };

  std::string encode() const;
  /// Nothing for a note that is empty, was cut short, or names a rank beyond the job's `size`.
  static std::optional<WaitState> decode(std::string_view note, int size);

  const Stance* stance_in(const ControllerId& controller) const;

  /// If it has vigils, nothing has moved on the rank, and it lists every stance with its round and
  /// phase. Otherwise it lists only old operations, so that a busy rank's note does not change.
  std::vector<BlockedThread> blocked_threads{};
  std::vector<Stance> stances{};
  /// The program's threads that use the runtime and are not waiting, so that they could still
  /// submit something.
  int other_threads = 0;
  /// Whether it has a thread that might yet do so: one that has never called, or only polls.
  bool needs_grace = false;
  /// The teams in which a long transfer is under way here, and moving.
  std::vector<ControllerId> moving{};
  Mood mood = Mood::patient;
};

/// Gives a rank's standing, or null if it shows none.
using WaitStates = std::function<const WaitState*(int rank)>;

/// Ascending ranks, as the first and last of each stretch without a gap.
std::vector<std::pair<int, int>> runs_of(std::span<const int> ranks);

}  // namespace roundel

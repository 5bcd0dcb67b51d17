// `WaitState`, which a rank publishes to say what it is waiting for, and its wire format.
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

/// How far a member has got in its controller's next round.
enum class Phase : std::uint8_t {
  idle,       ///< It has no open operation, and the round cannot complete without it.
  preparing,  ///< It has an operation that it has not announced yet.
  listening,  ///< It has announced everything, and enters the round once another member does.
  posted,     ///< It has sent its announcements, and waits for the other members'.
  transferring,
};

/// Identifies a controller on all ranks: its channel's tag, and its lowest and highest member.
struct ControllerId {
  static ControllerId of(const ChannelKey& key) {
    return {key.tag, key.members.front(), key.members.back()};
  }
  auto operator<=>(const ControllerId&) const = default;

  int tag = 0;
  int first = 0;
  int last = 0;
};

/// An operation that waits for other ranks, in words.
struct OpenOperation {
  std::string text() const { return description + label; }

  /// The same on all members that have submitted it.
  std::string description;
  /// The `label_suffix` of this rank's request.
  std::string label{};
};

/// The state of one of a rank's controllers.
struct ControllerState {
  std::vector<int> members() const;

  ControllerId controller;
  std::uint64_t rounds = 0;
  Phase phase = Phase::idle;
  /// The members as ranges of ranks, and only if it has open operations. Every rank stores every
  /// rank's state, so plain lists would grow with the square of the job's size.
  std::vector<std::pair<int, int>> member_runs{};
  /// The oldest open operations, and the total number that are open.
  std::vector<OpenOperation> operations{};
  std::uint64_t count = 0;
};

/// A thread of the program that is blocked on an operation.
struct BlockedThread {
  std::string operation;
  ControllerId controller;
  std::string location;
};

/// What a rank that has been waiting for a while tells the others.
struct WaitState {
  /// Lets the ranks that wait for one slow rank agree on which of them logs the warning.
  enum class Warning : std::uint8_t { not_due, overdue, logged };

  std::string encode() const;
  /// Returns nothing if the bytes are empty or truncated, or name a rank beyond the job's `size`.
  static std::optional<WaitState> decode(std::string_view encoded, int size);

  const ControllerState* state_in(const ControllerId& controller) const;

  /// If there are blocked threads, the rank has made no progress, and every controller is listed
  /// with its round and phase. Otherwise only old operations are listed, so that a busy rank does
  /// not have to publish its state again and again.
  std::vector<BlockedThread> blocked_threads{};
  std::vector<ControllerState> controller_states{};
  /// How many of the program's threads use the runtime and are not waiting. They could still submit
  /// something.
  int other_threads = 0;
  /// Whether some other thread might submit too: one that has never called the runtime, or that
  /// only polls.
  bool needs_grace = false;
  /// The controllers that have a long transfer under way on this rank, which is making progress.
  std::vector<ControllerId> moving{};
  Warning warning = Warning::not_due;
};

/// Returns a rank's wait state, or null if it has published none.
using WaitStates = std::function<const WaitState*(int rank)>;

/// Compresses ascending ranks into the first and last rank of each consecutive range.
std::vector<std::pair<int, int>> runs_of(std::span<const int> ranks);

}  // namespace roundel

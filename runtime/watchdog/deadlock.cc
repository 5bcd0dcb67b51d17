#include "runtime/watchdog/deadlock.h"

#include <set>

namespace roundel {
namespace {

const Standing* if_blocked(const Standing* standing) {
  return standing != nullptr && !standing->vigils.empty() ? standing : nullptr;
}

/// Whether the team's next round cannot end unless a member submits something.
bool is_at_rest(const Seat& known, const Standings& standings) {
  bool has_absentee = false;
  bool has_begun = false;
  for (const int member : known.members) {
    const Standing* standing = if_blocked(standings(member));
    if (standing == nullptr) return false;
    const Seat unopened{known.team};
    const Seat* listed = standing->seat_in(known.team);
    const Seat& seat = listed != nullptr ? *listed : unopened;
    if (seat.rounds != known.rounds || seat.phase == Phase::preparing ||
        seat.phase == Phase::transferring) {
      return false;
    }
    has_absentee |= seat.phase == Phase::absent;
    has_begun |= seat.phase == Phase::posted;
  }
  return has_absentee || !has_begun;
}

}  // namespace

std::vector<int> find_deadlock(int rank, const Standings& standings) {
  std::set<int> involved{rank};
  std::set<TeamId> examined;
  for (std::vector<int> unvisited{rank}; !unvisited.empty();) {
    const Standing* standing = if_blocked(standings(unvisited.back()));
    unvisited.pop_back();
    if (standing == nullptr) return {};
    for (const Seat& seat : standing->seats) {
      if (seat.phase == Phase::absent || !examined.insert(seat.team).second) continue;
      if (!is_at_rest(seat, standings)) return {};
      for (const int member : seat.members) {
        if (involved.insert(member).second) unvisited.push_back(member);
      }
    }
  }
  return {involved.begin(), involved.end()};
}

}  // namespace roundel

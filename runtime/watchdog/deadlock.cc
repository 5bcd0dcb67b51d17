#include "runtime/watchdog/deadlock.h"

#include <set>

namespace roundel {
namespace {

const Standing* if_blocked(const Standing* standing) {
  return standing != nullptr && !standing->vigils.empty() ? standing : nullptr;
}

/// Whether the team's next round cannot end unless a member submits something.
bool is_at_rest(const Stance& known, const Standings& standings) {
  bool has_absentee = false;
  bool has_begun = false;
  for (const int member : known.members()) {
    const Standing* standing = if_blocked(standings(member));
    if (standing == nullptr) return false;
    const Stance unopened{known.team};
    const Stance* listed = standing->stance_in(known.team);
    const Stance& stance = listed != nullptr ? *listed : unopened;
    if (stance.rounds != known.rounds || stance.phase == Phase::preparing ||
        stance.phase == Phase::transferring) {
      return false;
    }
    has_absentee |= stance.phase == Phase::absent;
    has_begun |= stance.phase == Phase::posted;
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
    for (const Stance& stance : standing->stances) {
      if (stance.phase == Phase::absent || !examined.insert(stance.team).second) continue;
      if (!is_at_rest(stance, standings)) return {};
      for (const int member : stance.members()) {
        if (involved.insert(member).second) unvisited.push_back(member);
      }
    }
  }
  return {involved.begin(), involved.end()};
}

}  // namespace roundel

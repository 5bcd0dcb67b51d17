#include "runtime/watchdog/deadlock.h"

#include <set>

namespace roundel {
namespace {

const WaitState* if_blocked(const WaitState* wait_state) {
  return wait_state != nullptr && !wait_state->blocked_threads.empty() ? wait_state : nullptr;
}

/// Whether the team's next round cannot end unless a member submits something.
bool is_at_rest(const Stance& known, const WaitStates& wait_states) {
  bool has_absentee = false;
  bool has_begun = false;
  for (const int member : known.members()) {
    const WaitState* wait_state = if_blocked(wait_states(member));
    if (wait_state == nullptr) return false;
    const Stance unopened{known.controller};
    const Stance* listed = wait_state->stance_in(known.controller);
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

std::vector<int> find_deadlock(int rank, const WaitStates& wait_states) {
  std::set<int> involved{rank};
  std::set<ControllerId> examined;
  for (std::vector<int> unvisited{rank}; !unvisited.empty();) {
    const WaitState* wait_state = if_blocked(wait_states(unvisited.back()));
    unvisited.pop_back();
    if (wait_state == nullptr) return {};
    for (const Stance& stance : wait_state->stances) {
      if (stance.phase == Phase::absent || !examined.insert(stance.controller).second) continue;
      if (!is_at_rest(stance, wait_states)) return {};
      for (const int member : stance.members()) {
        if (involved.insert(member).second) unvisited.push_back(member);
      }
    }
  }
  return {involved.begin(), involved.end()};
}

}  // namespace roundel

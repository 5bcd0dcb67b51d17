#include "runtime/watchdog/deadlock.h"

#include <set>

namespace roundel {
namespace {

const WaitState* if_blocked(const WaitState* wait_state) {
  return wait_state != nullptr && !wait_state->blocked_threads.empty() ? wait_state : nullptr;
}

/// Whether the controller's next round cannot complete unless a member submits something.
bool is_quiescent(const ControllerState& known, const WaitStates& wait_states) {
  bool has_idle_member = false;
  bool has_begun = false;
  for (const int member : known.members()) {
    const WaitState* wait_state = if_blocked(wait_states(member));
    if (wait_state == nullptr) return false;
    const ControllerState unopened{known.controller};
    const ControllerState* listed = wait_state->state_in(known.controller);
    const ControllerState& state = listed != nullptr ? *listed : unopened;
    if (state.rounds != known.rounds || state.phase == Phase::preparing ||
        state.phase == Phase::transferring) {
      return false;
    }
    has_idle_member |= state.phase == Phase::idle;
    has_begun |= state.phase == Phase::posted;
  }
  return has_idle_member || !has_begun;
}

}  // namespace

std::vector<int> find_deadlock(int rank, const WaitStates& wait_states) {
  std::set<int> involved{rank};
  std::set<ControllerId> examined;
  for (std::vector<int> unvisited{rank}; !unvisited.empty();) {
    const WaitState* wait_state = if_blocked(wait_states(unvisited.back()));
    unvisited.pop_back();
    if (wait_state == nullptr) return {};
    for (const ControllerState& state : wait_state->controller_states) {
      if (state.phase == Phase::idle || !examined.insert(state.controller).second) continue;
      if (!is_quiescent(state, wait_states)) return {};
      for (const int member : state.members()) {
        if (involved.insert(member).second) unvisited.push_back(member);
      }
    }
  }
  return {involved.begin(), involved.end()};
}

}  // namespace roundel

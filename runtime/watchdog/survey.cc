#include "runtime/watchdog/survey.h"

#include <algorithm>
#include <set>

#include "runtime/watchdog/wording.h"

namespace roundel {
namespace {

constexpr std::size_t kMostLabelsPosted = 32;

}  // namespace

Survey::Findings Survey::take(std::span<const std::shared_ptr<Controller>> controllers,
                              Seconds now) {
  // The threads first: whatever one has submitted before it blocked or ended, the teams then show.
  std::vector<Waiters::Entry> waiting = waiters_.list();
  const OpenOperations open = age(controllers, now);
  Findings findings;
  WaitState& wait_state = findings.wait_state;
  if (now - last_stir_ >= notable_ && !context_.gpu.busy()) {
    add_blocked_threads(wait_state, waiting, controllers, open);
  } else {
    // A program may poll for a rare message at each step of its work.
    std::erase_if(waiting, [](const Waiters::Entry& entry) { return entry.is_polling; });
  }
  find_awaited(findings, waiting, controllers, open, now);

  for (std::size_t index = 0; index < controllers.size(); ++index) {
    const Controller& controller = *controllers[index];
    examine_transfer(findings, controller, open[index], now);
    if (wait_state.blocked_threads.empty() && open[index].empty()) continue;
    Stance& stance = wait_state.stances.emplace_back(stance_of(controller, open[index]));
    if (wait_state.blocked_threads.empty()) {
      stance.rounds = 0;
      stance.phase = Phase::absent;
    }
    if (open[index].empty() || now - open[index][0]->noticed <= findings.longest_wait) continue;
    findings.longest_wait = now - open[index][0]->noticed;
    std::swap(wait_state.stances.front(), wait_state.stances.back());
  }
  return findings;
}

bool Survey::note_progress(std::span<const std::shared_ptr<Controller>> controllers, Seconds now) {
  std::map<ControllerId, Progress> current;
  bool has_any_moved = controllers.size() != progress_.size();
  for (const auto& controller : controllers) {
    const ControllerId id = ControllerId::of(controller->key());
    const auto known = progress_.find(id);
    Progress& progress = current[id] = {controller->progress(), controller->rounds(), now, now};
    if (known != progress_.end()) {
      if (known->second.count == progress.count) progress.last_move = known->second.last_move;
      if (known->second.rounds == progress.rounds) progress.last_round = known->second.last_round;
    }
    has_any_moved |= progress.last_move == now;
  }
  progress_ = std::move(current);
  return has_any_moved;
}

Survey::OpenOperations Survey::age(std::span<const std::shared_ptr<Controller>> controllers,
                                   Seconds now) {
  const bool has_any_moved = note_progress(controllers, now);
  if (has_any_moved) last_stir_ = now;
  OpenOperations open;
  for (const auto& controller : controllers) {
    // A long transfer is no stall, and neither is a join while the others are at work.
    const bool is_excused = controller->phase() == Phase::transferring &&
                            progress_.at(ControllerId::of(controller->key())).last_move == now;
    std::vector<Operation*>& operations = open.emplace_back(controller->open_operations());
    for (Operation* operation : operations) {
      if (operation->noticed == Seconds(0)) last_stir_ = operation->noticed = now;
      if (is_excused || (has_any_moved && operation->control == Control::join)) {
        operation->noticed = now;
      }
    }
    std::erase_if(operations, [&](const Operation* one) { return now - one->noticed < notable_; });
  }
  return open;
}

Stance Survey::stance_of(const Controller& controller, std::span<Operation* const> open) const {
  Stance stance{.controller = ControllerId::of(controller.key()),
                .rounds = controller.rounds(),
                .phase = controller.phase(),
                .count = open.size()};
  if (!open.empty() || stance.phase != Phase::absent)
    stance.member_runs = runs_of(controller.members());
  for (const Operation* operation : open.first(std::min(open.size(), kMostLabelsPosted))) {
    stance.operations.push_back(label(*operation, controller));
  }
  return stance;
}

void Survey::add_blocked_threads(WaitState& wait_state, std::span<const Waiters::Entry> waiting,
                                 std::span<const std::shared_ptr<Controller>> controllers,
                                 const OpenOperations& open) const {
  std::vector<Waiters::Entry> held_up;
  for (const Waiters::Entry& entry : waiting) {
    for (std::size_t index = 0; index < controllers.size(); ++index) {
      if (std::ranges::count(open[index], entry.operation) == 0) continue;
      const Controller& controller = *controllers[index];
      wait_state.blocked_threads.push_back({label(*entry.operation, controller),
                                            ControllerId::of(controller.key()),
                                            entry.caller.location});
      held_up.push_back(entry);
    }
  }
  count_other_threads(wait_state, held_up);
}

void Survey::count_other_threads(WaitState& wait_state,
                                 std::span<const Waiters::Entry> waiting) const {
  std::set<int> held_up;
  std::set<int> candidates;
  int callers = 0;
  bool is_unknown = false;
  for (const Waiters::Entry& entry : waiting) {
    held_up.insert(entry.thread);
    candidates.insert(entry.caller.thread_ids.begin(), entry.caller.thread_ids.end());
    callers = std::max(callers, entry.caller.threads);
    is_unknown |= entry.caller.threads == 0 && entry.caller.thread_ids.empty();
    wait_state.needs_grace |= entry.is_polling;
  }
  if (context_.settings.caller_threads > 0) {
    callers = static_cast<int>(context_.settings.caller_threads);
  }
  if (callers > 0) {
    wait_state.other_threads = std::max(callers - static_cast<int>(held_up.size()), 0);
    return;
  }
  wait_state.other_threads = is_unknown ? 1 : 0;
  for (const int thread : candidates) {
    if (held_up.contains(thread)) continue;
    if (waiters_.has_called(thread)) {
      ++wait_state.other_threads;
    } else {
      wait_state.needs_grace = true;
    }
  }
}

void Survey::find_awaited(Findings& findings, std::span<const Waiters::Entry> waiting,
                          std::span<const std::shared_ptr<Controller>> controllers,
                          const OpenOperations& open, Seconds now) {
  const auto earlier = std::exchange(waiting_since_, {});
  for (const Waiters::Entry& entry : waiting) {
    // By its thread alone, since a loop may poll several operations in turn.
    const std::pair wait(entry.thread, entry.is_polling ? nullptr : entry.operation);
    const Seconds since = waiting_since_[wait] = earlier.contains(wait) ? earlier.at(wait) : now;
    for (std::size_t index = 0; index < controllers.size(); ++index) {
      if (std::ranges::count(open[index], entry.operation) == 0) continue;
      const Seconds time = now - std::max(since, entry.operation->noticed);
      if (time <= findings.time_awaited) continue;
      findings.time_awaited = time;
      findings.awaited = stance_of(*controllers[index], open[index]);
    }
  }
}

void Survey::examine_transfer(Findings& findings, const Controller& controller,
                              std::span<Operation* const> open, Seconds now) const {
  const Phase phase = controller.phase();
  if (!context_.transport.is_networked() || phase < Phase::posted) return;
  const Progress& progress = progress_.at(ControllerId::of(controller.key()));
  // A GPU may take any time over the kernels that come before a transfer.
  if (now - progress.last_move >= notable_ && !controller.is_transferring_on_gpu()) {
    findings.stalled_transfers.push_back(stance_of(controller, open));
  } else if (phase == Phase::transferring && now - progress.last_round >= notable_) {
    findings.wait_state.moving.push_back(ControllerId::of(controller.key()));
  }
}

std::string Survey::label(const Operation& operation, const Controller& controller) const {
  return label_in_controller(operation, controller.key(), context_.transport.topology().rank);
}

}  // namespace roundel

#include "runtime/watchdog/wait_sampler.h"

#include <algorithm>
#include <set>

#include "runtime/watchdog/stall_messages.h"

namespace roundel {
namespace {

constexpr std::size_t kMostLabelsPosted = 32;

}  // namespace

WaitSampler::Sample WaitSampler::take(std::span<const std::shared_ptr<Controller>> controllers,
                                      Seconds now) {
  // List the threads first, so that the controllers then show everything that a thread submitted
  // before it blocked or ended.
  std::vector<Waiters::Entry> waiting = waiters_.list();
  const OpenOperations open = find_old_operations(controllers, now);
  Sample sample;
  WaitState& wait_state = sample.wait_state;
  if (now - last_activity_ >= min_wait_ && !context_.gpu.busy()) {
    add_blocked_threads(wait_state, waiting, controllers, open);
  } else {
    // A polling thread is not stalled while the rank makes progress: a program may poll for a rare
    // message at each step.
    std::erase_if(waiting, [](const Waiters::Entry& entry) { return entry.is_polling; });
  }
  find_awaited(sample, waiting, controllers, open, now);

  for (std::size_t index = 0; index < controllers.size(); ++index) {
    const Controller& controller = *controllers[index];
    examine_transfer(sample, controller, open[index], now);
    if (wait_state.blocked_threads.empty() && open[index].empty()) continue;
    ControllerState& state =
        wait_state.controller_states.emplace_back(state_of(controller, open[index]));
    if (wait_state.blocked_threads.empty()) {
      state.rounds = 0;
      state.phase = Phase::idle;
    }
    if (open[index].empty() || now - open[index][0]->first_seen <= sample.longest_wait) continue;
    sample.longest_wait = now - open[index][0]->first_seen;
    std::swap(wait_state.controller_states.front(), wait_state.controller_states.back());
  }
  return sample;
}

bool WaitSampler::note_progress(std::span<const std::shared_ptr<Controller>> controllers,
                                Seconds now) {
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

WaitSampler::OpenOperations WaitSampler::find_old_operations(
    std::span<const std::shared_ptr<Controller>> controllers, Seconds now) {
  const bool has_any_moved = note_progress(controllers, now);
  if (has_any_moved) last_activity_ = now;
  OpenOperations open;
  for (const auto& controller : controllers) {
    // A long transfer that progresses is no stall, and neither is a join while other ranks work.
    const bool is_progressing = controller->phase() == Phase::transferring &&
                                progress_.at(ControllerId::of(controller->key())).last_move == now;
    std::vector<Operation*>& operations = open.emplace_back(controller->open_operations());
    for (Operation* operation : operations) {
      if (operation->first_seen == Seconds(0)) last_activity_ = operation->first_seen = now;
      if (is_progressing || (has_any_moved && operation->control == Control::join)) {
        operation->first_seen = now;
      }
    }
    std::erase_if(operations,
                  [&](const Operation* one) { return now - one->first_seen < min_wait_; });
  }
  return open;
}

ControllerState WaitSampler::state_of(const Controller& controller,
                                      std::span<Operation* const> open) const {
  ControllerState state{.controller = ControllerId::of(controller.key()),
                        .rounds = controller.rounds(),
                        .phase = controller.phase(),
                        .count = open.size()};
  if (!open.empty() || state.phase != Phase::idle)
    state.member_runs = runs_of(controller.members());
  for (const Operation* operation : open.first(std::min(open.size(), kMostLabelsPosted))) {
    state.operations.push_back(describe(*operation, controller));
  }
  return state;
}

void WaitSampler::add_blocked_threads(WaitState& wait_state,
                                      std::span<const Waiters::Entry> waiting,
                                      std::span<const std::shared_ptr<Controller>> controllers,
                                      const OpenOperations& open) const {
  std::vector<Waiters::Entry> blocked;
  for (const Waiters::Entry& entry : waiting) {
    for (std::size_t index = 0; index < controllers.size(); ++index) {
      if (std::ranges::count(open[index], entry.operation) == 0) continue;
      const Controller& controller = *controllers[index];
      wait_state.blocked_threads.push_back({describe(*entry.operation, controller).text(),
                                            ControllerId::of(controller.key()),
                                            entry.caller.location});
      blocked.push_back(entry);
    }
  }
  count_other_threads(wait_state, blocked);
}

void WaitSampler::count_other_threads(WaitState& wait_state,
                                      std::span<const Waiters::Entry> waiting) const {
  std::set<int> blocked;
  std::set<int> candidates;
  int callers = 0;
  bool is_unknown = false;
  for (const Waiters::Entry& entry : waiting) {
    blocked.insert(entry.thread);
    candidates.insert(entry.caller.thread_ids.begin(), entry.caller.thread_ids.end());
    callers = std::max(callers, entry.caller.threads);
    is_unknown |= entry.caller.threads == 0 && entry.caller.thread_ids.empty();
    wait_state.needs_grace |= entry.is_polling;
  }
  if (context_.settings.caller_threads > 0) {
    callers = static_cast<int>(context_.settings.caller_threads);
  }
  if (callers > 0) {
    wait_state.other_threads = std::max(callers - static_cast<int>(blocked.size()), 0);
    return;
  }
  wait_state.other_threads = is_unknown ? 1 : 0;
  for (const int thread : candidates) {
    if (blocked.contains(thread)) continue;
    if (waiters_.has_called(thread)) {
      ++wait_state.other_threads;
    } else {
      wait_state.needs_grace = true;
    }
  }
}

void WaitSampler::find_awaited(Sample& sample, std::span<const Waiters::Entry> waiting,
                               std::span<const std::shared_ptr<Controller>> controllers,
                               const OpenOperations& open, Seconds now) {
  const auto earlier = std::exchange(waiting_since_, {});
  for (const Waiters::Entry& entry : waiting) {
    // A polling thread is keyed by its id alone, since a loop may poll several operations in turn.
    const std::pair wait(entry.thread, entry.is_polling ? nullptr : entry.operation);
    const Seconds since = waiting_since_[wait] = earlier.contains(wait) ? earlier.at(wait) : now;
    for (std::size_t index = 0; index < controllers.size(); ++index) {
      if (std::ranges::count(open[index], entry.operation) == 0) continue;
      const Seconds time = now - std::max(since, entry.operation->first_seen);
      if (time <= sample.time_awaited) continue;
      sample.time_awaited = time;
      sample.awaited = state_of(*controllers[index], open[index]);
    }
  }
}

void WaitSampler::examine_transfer(Sample& sample, const Controller& controller,
                                   std::span<Operation* const> open, Seconds now) const {
  const Phase phase = controller.phase();
  if (!context_.transport.is_networked() || phase < Phase::posted) return;
  const Progress& progress = progress_.at(ControllerId::of(controller.key()));
  // The kernels that precede a transfer on a GPU's stream may take any amount of time.
  if (now - progress.last_move >= min_wait_ && !controller.is_transferring_on_gpu()) {
    sample.stalled_transfers.push_back(state_of(controller, open));
  } else if (phase == Phase::transferring && now - progress.last_round >= min_wait_) {
    sample.wait_state.moving.push_back(ControllerId::of(controller.key()));
  }
}

OpenOperation WaitSampler::describe(const Operation& operation,
                                    const Controller& controller) const {
  return {label_in_controller(operation, controller.key(), context_.transport.topology().rank),
          label_suffix(operation.request.label)};
}

}  // namespace roundel

#include "runtime/watchdog/watchdog.h"

#include <algorithm>

#include "base/errors.h"
#include "runtime/watchdog/deadlock.h"
#include "runtime/watchdog/stall_messages.h"

namespace roundel {
namespace {

constexpr Seconds kLongestGapCounted{1};
/// Long enough for a wait state to reach every rank.
constexpr Seconds kPropagationTime{0.3};
/// How long to wait for a thread that has never called Roundel, such as a logger's, to submit after
/// all.
constexpr Seconds kGraceForOtherThreads{10};
/// A frozen peer also stops a transfer. Wait this much longer, so that its missing heartbeats give
/// the more precise error.
constexpr Seconds kTimeToMissHeartbeats{5};

/// Half of the shortest timeout, which leaves the other half for the wait states to reach all
/// ranks.
Seconds min_reported_wait(const Settings& settings) {
  Seconds shortest{10};
  for (const Seconds limit : {settings.deadlock_timeout, settings.stall_warning,
                              settings.stall_timeout, settings.peer_timeout}) {
    if (limit > Seconds(0)) shortest = std::min(shortest, limit);
  }
  return shortest / 2;
}

bool has_passed(Seconds limit, Seconds waited) { return limit > Seconds(0) && waited >= limit; }

}  // namespace

Watchdog::Watchdog(const Context& context, std::function<Caller()> describe_caller)
    : context_(context),
      status_store_(context.health.status_store()),
      min_wait_(min_reported_wait(context.settings)),
      interval_(std::chrono::duration_cast<Clock::duration>(
          std::clamp<Seconds>(min_wait_ / 4, std::chrono::milliseconds(1), kMaxSleep))),
      waiters_(std::move(describe_caller), min_wait_ / 2),
      sampler_(context, waiters_, min_wait_) {}

void Watchdog::check(std::span<const std::shared_ptr<Controller>> controllers) {
  const Clock::time_point time = Clock::now();
  if (time - last_check_ < interval_) return;
  now_ += std::min<Seconds>(time - std::exchange(last_check_, time), kLongestGapCounted);

  WaitSampler::Sample sample = sampler_.take(controllers, now_);
  WaitState& wait_state = sample.wait_state;
  if (!has_passed(context_.settings.stall_warning, sample.longest_wait)) {
    warning_ = WaitState::Warning::not_due;
  }
  wait_state.warning = warning_;
  post(wait_state);
  const std::uint64_t version = status_store_.update_count(Topic::wait_state);
  if (std::exchange(version_read_, version) != version) read_.clear();
  check_transfers(sample.stalled_transfers);
  check_time_limit(sample.awaited, sample.time_awaited);
  if (wait_state.controller_states.empty()) return;
  check_for_deadlock();
  warn_of_stall(wait_state.controller_states[0], sample.longest_wait);
}

void Watchdog::post(const WaitState& wait_state) {
  if (wait_state.blocked_threads.empty()) {
    deadlocked_since_.reset();
    has_warned_of_deadlock_ = false;
  }
  if (wait_state.controller_states.empty()) warning_ = WaitState::Warning::not_due;
  std::string encoded = wait_state.encode();
  if (encoded == posted_) return;
  posted_ = std::move(encoded);
  status_store_.post(Topic::wait_state, posted_);
}

const WaitState* Watchdog::wait_state_of(int rank) {
  const auto [place, is_new] = read_.try_emplace(rank);
  std::optional<WaitState>& wait_state = place->second;
  if (is_new)
    wait_state = WaitState::decode(status_store_.read(Topic::wait_state, rank),
                                   context_.transport.topology().size());
  return wait_state ? &*wait_state : nullptr;
}

void Watchdog::check_for_deadlock() {
  const Topology& topology = context_.transport.topology();
  const Seconds timeout = context_.settings.deadlock_timeout;
  if (timeout == Seconds(0)) return;
  const std::vector<int> ranks = find_deadlock(topology.rank, wait_states_);
  if (ranks.empty()) return deadlocked_since_.reset();
  // A deadlock must persist, because an interrupted wait takes a moment to be withdrawn.
  deadlocked_since_ = deadlocked_since_.value_or(now_);
  const Seconds overdue = now_ - *deadlocked_since_ - (timeout - min_wait_);
  if (overdue < Seconds(0)) return;

  std::vector<int> may_still_submit = ranks;
  std::erase_if(may_still_submit, [&](int rank) {
    const WaitState& wait_state = *wait_state_of(rank);
    return wait_state.other_threads == 0 &&
           !(wait_state.needs_grace && overdue < kGraceForOtherThreads);
  });
  if (may_still_submit.empty()) {
    fail(
        ErrorCode::stalled,
        "deadlock: these ranks wait for operations that cannot match.{}\nEvery member of a process "
        "set must submit the same names, and its unnamed operations in the same order",
        list_waits(topology, ranks, wait_states_));
  }
  if (ranks[0] != topology.rank || std::exchange(has_warned_of_deadlock_, true)) return;
  context_.log(LogLevel::warning,
               "probable deadlock: these ranks wait for operations that do not match.{}\nThe job "
               "goes on for now, since a thread of {} could still submit them",
               list_waits(topology, ranks, wait_states_), name_ranks(topology, may_still_submit));
}

void Watchdog::check_transfers(std::span<const ControllerState> stalled_transfers) {
  const Seconds timeout = context_.settings.peer_timeout;
  const std::map<ControllerId, Seconds> earlier = std::exchange(stuck_since_, {});
  for (const ControllerState& state : stalled_transfers) {
    if (timeout == Seconds(0) || !is_stuck(state)) continue;
    const auto known = earlier.find(state.controller);
    const Seconds since = stuck_since_[state.controller] =
        known != earlier.end() ? known->second : now_;
    const Seconds time = now_ - since + min_wait_;
    if (time < timeout + kTimeToMissHeartbeats) continue;
    fail(ErrorCode::stalled, "{}", explain_stuck_transfer(state, time));
  }
}

bool Watchdog::is_stuck(const ControllerState& state) {
  return std::ranges::all_of(state.members(), [&](int member) {
    const WaitState* wait_state = wait_state_of(member);
    if (wait_state != nullptr && std::ranges::count(wait_state->moving, state.controller) > 0)
      return false;
    if (state.phase == Phase::transferring) return true;
    const ControllerState* other =
        wait_state != nullptr ? wait_state->state_in(state.controller) : nullptr;
    return other != nullptr &&
           std::pair(other->rounds, other->phase) >= std::pair(state.rounds, Phase::posted);
  });
}

void Watchdog::check_time_limit(const std::optional<ControllerState>& awaited, Seconds waited) {
  if (!awaited || !has_passed(context_.settings.stall_timeout, waited)) {
    stacks_for_error_.reset();
  } else if (const auto text = explain(*awaited, waited, stacks_for_error_)) {
    fail(ErrorCode::stalled, "ROUNDEL_STALL_TIMEOUT has passed: {}", *text);
  }
}

void Watchdog::warn_of_stall(const ControllerState& state, Seconds waited) {
  if (!has_passed(context_.settings.stall_warning, waited)) return;
  if (warning_ == WaitState::Warning::not_due) {
    warning_ = WaitState::Warning::overdue;
    overdue_since_ = now_;
    is_warning_pending_ = false;
  } else if (warning_ == WaitState::Warning::overdue && now_ - overdue_since_ > kPropagationTime &&
             should_log_warning(state)) {
    warning_ = WaitState::Warning::logged;
    is_warning_pending_ = true;
    stacks_for_warning_.reset();
  }
  if (!is_warning_pending_) return;
  if (const auto text = explain(state, waited, stacks_for_warning_)) {
    is_warning_pending_ = false;
    context_.log(LogLevel::warning, "{}", *text);
  }
}

std::optional<std::string> Watchdog::explain(const ControllerState& state, Seconds waited,
                                             std::optional<StackRequest>& request) {
  if (!request) request.emplace(status_store_, find_missing(state, wait_states_));
  if (!request->is_over()) return std::nullopt;
  const Topology& topology = context_.transport.topology();
  return explain_stall(topology, state, waited, wait_states_) + request->describe(topology);
}

bool Watchdog::should_log_warning(const ControllerState& state) {
  return std::ranges::none_of(state.members(), [&](int member) {
    const WaitState* other = wait_state_of(member);
    if (other == nullptr || other->controller_states.empty() ||
        other->controller_states[0].controller != state.controller)
      return false;
    return other->warning == WaitState::Warning::logged ||
           (other->warning == WaitState::Warning::overdue &&
            member < context_.transport.topology().rank);
  });
}

}  // namespace roundel

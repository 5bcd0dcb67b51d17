#include "runtime/watchdog/watchdog.h"

#include <algorithm>

#include "base/errors.h"
#include "runtime/watchdog/deadlock.h"
#include "runtime/watchdog/wording.h"

namespace roundel {
namespace {

constexpr Seconds kLongestGapCounted{1};
/// Enough for a note to reach every rank.
constexpr Seconds kTimeToSpread{0.3};
/// For a thread that has never called Roundel, such as a logger's, to show that it does after all.
constexpr Seconds kGraceForOtherThreads{10};
/// A frozen peer stops a transfer too. In this time, its missing heartbeats give the better error.
constexpr Seconds kTimeToMissHeartbeats{5};

/// Half of the shortest limit, which leaves the other half for the news to spread.
Seconds notable_wait(const Settings& settings) {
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
      notable_(notable_wait(context.settings)),
      interval_(std::chrono::duration_cast<Clock::duration>(
          std::clamp<Seconds>(notable_ / 4, std::chrono::milliseconds(1), kLongestSleep))),
      waiters_(std::move(describe_caller), notable_ / 2),
      survey_(context, waiters_, notable_) {}

void Watchdog::look(std::span<const std::shared_ptr<Controller>> controllers) {
  const Clock::time_point time = Clock::now();
  if (time - last_look_ < interval_) return;
  now_ += std::min<Seconds>(time - std::exchange(last_look_, time), kLongestGapCounted);

  Survey::Findings findings = survey_.take(controllers, now_);
  WaitState& wait_state = findings.wait_state;
  if (!has_passed(context_.settings.stall_warning, findings.longest_wait)) {
    mood_ = WaitState::Mood::patient;
  }
  wait_state.mood = mood_;
  post(wait_state);
  const std::uint64_t edition = status_store_.edition(Topic::wait_state);
  if (std::exchange(edition_read_, edition) != edition) read_.clear();
  check_transfers(findings.stalled_transfers);
  check_time_limit(findings.awaited, findings.time_awaited);
  if (wait_state.stances.empty()) return;
  check_for_deadlock();
  warn_of_stall(wait_state.stances[0], findings.longest_wait);
}

void Watchdog::post(const WaitState& wait_state) {
  if (wait_state.blocked_threads.empty()) {
    deadlocked_since_.reset();
    has_warned_of_deadlock_ = false;
  }
  if (wait_state.stances.empty()) mood_ = WaitState::Mood::patient;
  std::string note = wait_state.encode();
  if (note == posted_) return;
  posted_ = std::move(note);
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
  // A wait that was interrupted takes a moment to be withdrawn.
  deadlocked_since_ = deadlocked_since_.value_or(now_);
  const Seconds overdue = now_ - *deadlocked_since_ - (timeout - notable_);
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

void Watchdog::check_transfers(std::span<const Stance> stalled_transfers) {
  const Seconds timeout = context_.settings.peer_timeout;
  const std::map<ControllerId, Seconds> earlier = std::exchange(stuck_since_, {});
  for (const Stance& stance : stalled_transfers) {
    if (timeout == Seconds(0) || !is_stuck(stance)) continue;
    const auto known = earlier.find(stance.controller);
    const Seconds since = stuck_since_[stance.controller] =
        known != earlier.end() ? known->second : now_;
    const Seconds time = now_ - since + notable_;
    if (time < timeout + kTimeToMissHeartbeats) continue;
    fail(ErrorCode::stalled, "{}", explain_stuck_transfer(stance, time));
  }
}

bool Watchdog::is_stuck(const Stance& stance) {
  return std::ranges::all_of(stance.members(), [&](int member) {
    const WaitState* wait_state = wait_state_of(member);
    if (wait_state != nullptr && std::ranges::count(wait_state->moving, stance.controller) > 0)
      return false;
    if (stance.phase == Phase::transferring) return true;
    const Stance* other =
        wait_state != nullptr ? wait_state->stance_in(stance.controller) : nullptr;
    return other != nullptr &&
           std::pair(other->rounds, other->phase) >= std::pair(stance.rounds, Phase::posted);
  });
}

void Watchdog::check_time_limit(const std::optional<Stance>& awaited, Seconds waited) {
  if (!awaited || !has_passed(context_.settings.stall_timeout, waited)) {
    stacks_for_error_.reset();
  } else if (const auto text = explain(*awaited, waited, stacks_for_error_)) {
    fail(ErrorCode::stalled, "ROUNDEL_STALL_TIMEOUT has passed: {}", *text);
  }
}

void Watchdog::warn_of_stall(const Stance& stance, Seconds waited) {
  if (!has_passed(context_.settings.stall_warning, waited)) return;
  if (mood_ == WaitState::Mood::patient) {
    mood_ = WaitState::Mood::overdue;
    overdue_since_ = now_;
    owes_warning_ = false;
  } else if (mood_ == WaitState::Mood::overdue && now_ - overdue_since_ > kTimeToSpread &&
             is_spokesman(stance)) {
    mood_ = WaitState::Mood::has_warned;
    owes_warning_ = true;
    stacks_for_warning_.reset();
  }
  if (!owes_warning_) return;
  if (const auto text = explain(stance, waited, stacks_for_warning_)) {
    owes_warning_ = false;
    context_.log(LogLevel::warning, "{}", *text);
  }
}

std::optional<std::string> Watchdog::explain(const Stance& stance, Seconds waited,
                                             std::optional<StackRequest>& request) {
  if (!request) request.emplace(status_store_, find_missing(stance, wait_states_));
  if (!request->is_over()) return std::nullopt;
  const Topology& topology = context_.transport.topology();
  return explain_stall(topology, stance, waited, wait_states_) + request->describe(topology);
}

bool Watchdog::is_spokesman(const Stance& stance) {
  return std::ranges::none_of(stance.members(), [&](int member) {
    const WaitState* other = wait_state_of(member);
    if (other == nullptr || other->stances.empty() ||
        other->stances[0].controller != stance.controller)
      return false;
    return other->mood == WaitState::Mood::has_warned ||
           (other->mood == WaitState::Mood::overdue && member < context_.transport.topology().rank);
  });
}

}  // namespace roundel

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

/// Half of the shortest limit, which leaves the other half for the news to spread.
Seconds notable_wait(const Settings& settings) {
  Seconds shortest{10};
  for (const Seconds limit :
       {settings.deadlock_timeout, settings.stall_warning, settings.stall_timeout}) {
    if (limit > Seconds(0)) shortest = std::min(shortest, limit);
  }
  return shortest / 2;
}

bool has_passed(Seconds limit, Seconds waited) { return limit > Seconds(0) && waited >= limit; }

}  // namespace

Watchdog::Watchdog(const Context& context, std::function<Caller()> describe_caller)
    : context_(context),
      board_(context.transport.board()),
      notable_(notable_wait(context.settings)),
      interval_(std::chrono::duration_cast<Clock::duration>(
          std::clamp<Seconds>(notable_ / 4, std::chrono::milliseconds(1), kLongestSleep))),
      waiters_(std::move(describe_caller), notable_ / 2),
      survey_(context, waiters_, notable_) {}

void Watchdog::look(std::span<const std::shared_ptr<Team>> teams) {
  const Clock::time_point time = Clock::now();
  if (time - last_look_ < interval_) return;
  now_ += std::min<Seconds>(time - std::exchange(last_look_, time), kLongestGapCounted);

  auto [standing, longest_wait] = survey_.take(teams, now_);
  if (!has_passed(context_.settings.stall_warning, longest_wait)) mood_ = Standing::Mood::patient;
  standing.mood = mood_;
  post(standing);
  if (standing.stances.empty()) return;
  const std::uint64_t edition = board_.edition(Topic::standing);
  if (std::exchange(edition_read_, edition) != edition) read_.clear();
  check_for_deadlock();
  check_for_stall(standing.stances[0], longest_wait);
}

void Watchdog::post(const Standing& standing) {
  if (standing.vigils.empty()) {
    deadlocked_since_.reset();
    has_warned_of_deadlock_ = false;
  }
  if (standing.stances.empty()) mood_ = Standing::Mood::patient;
  std::string note = standing.encode();
  if (note == posted_) return;
  posted_ = std::move(note);
  board_.post(Topic::standing, posted_);
}

const Standing* Watchdog::standing_of(int rank) {
  const auto [place, is_new] = read_.try_emplace(rank);
  std::optional<Standing>& standing = place->second;
  if (is_new) standing = Standing::decode(board_.read(Topic::standing, rank));
  return standing ? &*standing : nullptr;
}

void Watchdog::check_for_deadlock() {
  const Topology& topology = context_.transport.topology();
  const Seconds timeout = context_.settings.deadlock_timeout;
  if (timeout == Seconds(0)) return;
  const std::vector<int> ranks = find_deadlock(topology.rank, standings_);
  if (ranks.empty()) return deadlocked_since_.reset();
  // A wait that was interrupted takes a moment to be withdrawn.
  deadlocked_since_ = deadlocked_since_.value_or(now_);
  if (now_ - *deadlocked_since_ < timeout - notable_) return;

  std::vector<int> with_threads = ranks;
  std::erase_if(with_threads, [this](int rank) { return standing_of(rank)->other_threads == 0; });
  if (with_threads.empty()) {
    fail(
        ErrorCode::stalled,
        "deadlock: these ranks wait for operations that cannot match.{}\nEvery member of a process "
        "set must submit the same names, and its unnamed operations in the same order",
        list_waits(topology, ranks, standings_));
  }
  if (ranks[0] != topology.rank || std::exchange(has_warned_of_deadlock_, true)) return;
  context_.log(LogLevel::warning,
               "probable deadlock: these ranks wait for operations that do not match.{}\nThe job "
               "goes on, since another thread of {} could still submit them. If only one thread "
               "calls Roundel, ROUNDEL_CALLER_THREADS=1 makes this an error",
               list_waits(topology, ranks, standings_), name_ranks(topology, with_threads));
}

void Watchdog::check_for_stall(const Stance& stance, Seconds waited) {
  const auto explain = [&] {
    return explain_stall(context_.transport.topology(), stance, waited, standings_);
  };
  if (has_passed(context_.settings.stall_timeout, waited)) {
    fail(ErrorCode::stalled, "ROUNDEL_STALL_TIMEOUT has passed: {}", explain());
  }
  if (!has_passed(context_.settings.stall_warning, waited)) return;
  if (mood_ == Standing::Mood::patient) {
    mood_ = Standing::Mood::overdue;
    overdue_since_ = now_;
  } else if (mood_ == Standing::Mood::overdue && now_ - overdue_since_ > kTimeToSpread &&
             is_spokesman(stance)) {
    mood_ = Standing::Mood::has_warned;
    context_.log(LogLevel::warning, "{}", explain());
  }
}

bool Watchdog::is_spokesman(const Stance& stance) {
  return std::ranges::none_of(stance.members(), [&](int member) {
    const Standing* other = standing_of(member);
    if (other == nullptr || other->stances[0].team != stance.team) return false;
    return other->mood == Standing::Mood::has_warned ||
           (other->mood == Standing::Mood::overdue && member < context_.transport.topology().rank);
  });
}

}  // namespace roundel

#include "runtime/watchdog/survey.h"

#include <algorithm>
#include <set>

#include "runtime/watchdog/wording.h"

namespace roundel {
namespace {

constexpr std::size_t kMostLabelsPosted = 32;

}  // namespace

Survey::Findings Survey::take(std::span<const std::shared_ptr<Team>> teams, Seconds now) {
  // The threads first: whatever one has submitted before it blocked or ended, the teams then show.
  std::vector<Waiters::Entry> waiting = waiters_.list();
  const OpenOperations open = age(teams, now);
  Findings findings;
  Standing& standing = findings.standing;
  if (now - last_stir_ >= notable_ && !context_.gpu.busy()) {
    add_vigils(standing, waiting, teams, open);
  } else {
    // A program may poll for a rare message at each step of its work.
    std::erase_if(waiting, [](const Waiters::Entry& entry) { return entry.is_polling; });
  }
  find_awaited(findings, waiting, teams, open, now);

  for (std::size_t index = 0; index < teams.size(); ++index) {
    const Team& team = *teams[index];
    examine_transfer(findings, team, open[index], now);
    if (standing.vigils.empty() && open[index].empty()) continue;
    Stance& stance = standing.stances.emplace_back(stance_of(team, open[index]));
    if (standing.vigils.empty()) {
      stance.rounds = 0;
      stance.phase = Phase::absent;
    }
    if (open[index].empty() || now - open[index][0]->noticed <= findings.longest_wait) continue;
    findings.longest_wait = now - open[index][0]->noticed;
    std::swap(standing.stances.front(), standing.stances.back());
  }
  return findings;
}

bool Survey::note_progress(std::span<const std::shared_ptr<Team>> teams, Seconds now) {
  std::map<TeamId, Progress> current;
  bool has_any_moved = teams.size() != progress_.size();
  for (const auto& team : teams) {
    const TeamId id = TeamId::of(team->key());
    const auto known = progress_.find(id);
    Progress& progress = current[id] = {team->progress(), team->rounds(), now, now};
    if (known != progress_.end()) {
      if (known->second.count == progress.count) progress.last_move = known->second.last_move;
      if (known->second.rounds == progress.rounds) progress.last_round = known->second.last_round;
    }
    has_any_moved |= progress.last_move == now;
  }
  progress_ = std::move(current);
  return has_any_moved;
}

Survey::OpenOperations Survey::age(std::span<const std::shared_ptr<Team>> teams, Seconds now) {
  const bool has_any_moved = note_progress(teams, now);
  if (has_any_moved) last_stir_ = now;
  OpenOperations open;
  for (const auto& team : teams) {
    // A long transfer is no stall, and neither is a join while the others are at work.
    const bool is_excused = team->phase() == Phase::transferring &&
                            progress_.at(TeamId::of(team->key())).last_move == now;
    std::vector<Operation*>& operations = open.emplace_back(team->open_operations());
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

Stance Survey::stance_of(const Team& team, std::span<Operation* const> open) const {
  Stance stance{.team = TeamId::of(team.key()),
                .rounds = team.rounds(),
                .phase = team.phase(),
                .count = open.size()};
  if (!open.empty() || stance.phase != Phase::absent) stance.member_runs = runs_of(team.members());
  for (const Operation* operation : open.first(std::min(open.size(), kMostLabelsPosted))) {
    stance.operations.push_back(label(*operation, team));
  }
  return stance;
}

void Survey::add_vigils(Standing& standing, std::span<const Waiters::Entry> waiting,
                        std::span<const std::shared_ptr<Team>> teams,
                        const OpenOperations& open) const {
  std::vector<Waiters::Entry> held_up;
  for (const Waiters::Entry& entry : waiting) {
    for (std::size_t index = 0; index < teams.size(); ++index) {
      if (std::ranges::count(open[index], entry.operation) == 0) continue;
      const Team& team = *teams[index];
      standing.vigils.push_back(
          {label(*entry.operation, team), TeamId::of(team.key()), entry.caller.location});
      held_up.push_back(entry);
    }
  }
  count_other_threads(standing, held_up);
}

void Survey::count_other_threads(Standing& standing,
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
    standing.needs_grace |= entry.is_polling;
  }
  if (context_.settings.caller_threads > 0) {
    callers = static_cast<int>(context_.settings.caller_threads);
  }
  if (callers > 0) {
    standing.other_threads = std::max(callers - static_cast<int>(held_up.size()), 0);
    return;
  }
  standing.other_threads = is_unknown ? 1 : 0;
  for (const int thread : candidates) {
    if (held_up.contains(thread)) continue;
    if (waiters_.has_called(thread)) {
      ++standing.other_threads;
    } else {
      standing.needs_grace = true;
    }
  }
}

void Survey::find_awaited(Findings& findings, std::span<const Waiters::Entry> waiting,
                          std::span<const std::shared_ptr<Team>> teams, const OpenOperations& open,
                          Seconds now) {
  const auto earlier = std::exchange(waiting_since_, {});
  for (const Waiters::Entry& entry : waiting) {
    // By its thread alone, since a loop may poll several operations in turn.
    const std::pair wait(entry.thread, entry.is_polling ? nullptr : entry.operation);
    const Seconds since = waiting_since_[wait] = earlier.contains(wait) ? earlier.at(wait) : now;
    for (std::size_t index = 0; index < teams.size(); ++index) {
      if (std::ranges::count(open[index], entry.operation) == 0) continue;
      const Seconds time = now - std::max(since, entry.operation->noticed);
      if (time <= findings.time_awaited) continue;
      findings.time_awaited = time;
      findings.awaited = stance_of(*teams[index], open[index]);
    }
  }
}

void Survey::examine_transfer(Findings& findings, const Team& team,
                              std::span<Operation* const> open, Seconds now) const {
  const Phase phase = team.phase();
  if (!context_.transport.is_networked() || phase < Phase::posted) return;
  const Progress& progress = progress_.at(TeamId::of(team.key()));
  // A GPU may take any time over the kernels that come before a transfer.
  if (now - progress.last_move >= notable_ && !team.is_transferring_on_gpu()) {
    findings.stalled_transfers.push_back(stance_of(team, open));
  } else if (phase == Phase::transferring && now - progress.last_round >= notable_) {
    findings.standing.moving.push_back(TeamId::of(team.key()));
  }
}

std::string Survey::label(const Operation& operation, const Team& team) const {
  return label_in_team(operation, team.key(), context_.transport.topology().rank);
}

}  // namespace roundel

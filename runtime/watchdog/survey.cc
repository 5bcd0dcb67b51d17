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
  const std::vector<Waiters::Entry> waiting = waiters_.list();
  const OpenOperations open = age(teams, now);
  Findings findings;
  Standing& standing = findings.standing;
  if (now - last_stir_ >= notable_ && !context_.gpu.busy())
    add_vigils(standing, waiting, teams, open);

  for (std::size_t index = 0; index < teams.size(); ++index) {
    const Team& team = *teams[index];
    Stance stance{.team = TeamId::of(team.key()), .count = open[index].size()};
    if (!standing.vigils.empty()) {
      stance.rounds = team.rounds();
      stance.phase = team.phase();
    } else if (stance.count == 0) {
      continue;
    }
    if (stance.count > 0 || stance.phase != Phase::absent) {
      stance.member_runs = runs_of(team.members());
    }
    for (const Operation* operation : open[index]) {
      if (stance.operations.size() == kMostLabelsPosted) break;
      stance.operations.push_back(label(*operation, team));
    }
    standing.stances.push_back(std::move(stance));
    if (open[index].empty() || now - open[index][0]->noticed <= findings.longest_wait) continue;
    findings.longest_wait = now - open[index][0]->noticed;
    std::swap(standing.stances.front(), standing.stances.back());
  }
  return findings;
}

Survey::OpenOperations Survey::age(std::span<const std::shared_ptr<Team>> teams, Seconds now) {
  std::map<TeamId, std::uint64_t> moves;
  for (const auto& team : teams) moves[TeamId::of(team->key())] = team->moves() + team->rounds();
  const bool has_any_moved = moves != moves_;
  if (has_any_moved) last_stir_ = now;

  OpenOperations open;
  for (const auto& team : teams) {
    const TeamId id = TeamId::of(team->key());
    // A long transfer is no stall, and neither is a join while the others are at work.
    const bool is_excused = team->phase() == Phase::transferring && moves[id] != moves_[id];
    std::vector<Operation*>& operations = open.emplace_back(team->open_operations());
    for (Operation* operation : operations) {
      if (operation->noticed == Seconds(0)) last_stir_ = operation->noticed = now;
      if (is_excused || (has_any_moved && operation->control == Control::join)) {
        operation->noticed = now;
      }
    }
    std::erase_if(operations, [&](const Operation* one) { return now - one->noticed < notable_; });
  }
  moves_ = std::move(moves);
  return open;
}

void Survey::add_vigils(Standing& standing, std::span<const Waiters::Entry> waiting,
                        std::span<const std::shared_ptr<Team>> teams,
                        const OpenOperations& open) const {
  std::set<std::thread::id> blocked;
  int threads = 0;
  bool is_unknown = false;
  for (const Waiters::Entry& entry : waiting) {
    for (std::size_t index = 0; index < teams.size(); ++index) {
      if (std::ranges::count(open[index], entry.operation) == 0) continue;
      const Team& team = *teams[index];
      standing.vigils.push_back(
          {label(*entry.operation, team), TeamId::of(team.key()), entry.caller.location});
      blocked.insert(entry.thread);
      threads = std::max(threads, entry.caller.threads);
      is_unknown |= entry.caller.threads == 0;
    }
  }
  if (context_.settings.caller_threads > 0) {
    threads = static_cast<int>(context_.settings.caller_threads);
    is_unknown = false;
  }
  standing.other_threads = std::max(threads - static_cast<int>(blocked.size()), is_unknown ? 1 : 0);
}

std::string Survey::label(const Operation& operation, const Team& team) const {
  return label_in_team(operation, team.key(), context_.transport.topology().rank);
}

}  // namespace roundel

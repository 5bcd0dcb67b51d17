#include "support/random_program.h"

#include <algorithm>

#include "support/layouts.h"

namespace roundel::test {

RandomProgram::RandomProgram(Runtime& runtime, int seed, std::atomic<int>& threads)
    : runtime_(runtime), threads_(threads), shared_(seed), own_((100 * seed) + runtime.rank()) {
  threads_ = 1;
  for (int rank = 0; rank < runtime.size(); ++rank) sets_[kWorld].push_back(rank);
}

void RandomProgram::run_phase() {
  if (draw(2) == 0) toggle_set(some_ranks());
  const bool has_join = draw(3) == 0;
  const std::vector<int> joined = has_join ? some_ranks() : std::vector<int>{};
  std::array<std::vector<Exercise>, 2> by_thread;
  for (int index = 0; index < 10; ++index) {
    const Exercise exercise = draw_exercise(index, joined);
    if (includes_me(exercise.members) && !includes_me(joined)) {
      by_thread[own_() % 2].push_back(exercise);
    }
  }
  for (auto& exercises : by_thread) std::shuffle(exercises.begin(), exercises.end(), own_);

  std::optional<Handle> refused;
  if (!has_join && runtime_.size() > 1 && draw(2) == 0) {
    Request request = sum_request(1, "disputed");
    request.prescale = runtime_.rank();
    refused = runtime_.submit(request);
  }
  threads_ = 2;
  on_threads(2, [&](int thread) {
    perform_together(runtime_, by_thread[thread]);
    threads_ = 1;  // The other one, or else the thread that waits for both.
  });
  if (refused) expect_error(ErrorCode::mismatch, {"'disputed'"}, [&] { refused->wait(); });
  if (has_join) runtime_.join();
}

void RandomProgram::run_without(int leaver) {
  for (int index = 0; index < 10; ++index) {
    const Exercise exercise = draw_exercise(index, {});
    if (!includes_me(exercise.members)) continue;
    if (std::ranges::count(exercise.members, leaver) == 0) {
      perform(runtime_, exercise);
      continue;
    }
    expect_error(ErrorCode::peer_lost, {"rank " + std::to_string(leaver), "has exited"},
                 [&] { perform(runtime_, exercise); });
  }
}

void RandomProgram::run_into_deadlock() {
  const auto& [id, drawn] = *std::next(sets_.begin(), draw(sets_.size()));
  const int set = drawn.size() > 1 ? id : kWorld;
  const std::vector<int>& members = sets_[set];
  const bool is_ring = draw(2) == 0;
  Request request = sum_request(1, "everyone's");
  if (const auto own = std::ranges::find(members, runtime_.rank()); own != members.end()) {
    request = sum_request(1, own == members.begin() ? "this" : "that", is_ring ? kWorld : set);
    if (is_ring) {
      request.collective = Collective::receive;
      request.root = members[(own - members.begin() + 1) % members.size()];
    }
  }
  runtime_.run(request);
}

bool RandomProgram::includes_me(const std::vector<int>& ranks) const {
  return std::count(ranks.begin(), ranks.end(), runtime_.rank()) > 0;
}

std::vector<int> RandomProgram::some_ranks() {
  std::vector<int> ranks;
  for (int rank = 0; rank < runtime_.size(); ++rank) {
    if (draw(2) == 0) ranks.push_back(rank);
  }
  return ranks;
}

void RandomProgram::toggle_set(const std::vector<int>& ranks) {
  if (ranks.empty() || ranks == sets_[kWorld]) return;
  for (const auto& [id, members] : sets_) {
    if (members != ranks && (id == kWorld || draw(4) != 0)) continue;
    runtime_.remove_process_set(id);
    sets_.erase(sets_.find(id));
    return;
  }
  sets_[runtime_.add_process_set(ranks)] = ranks;
}

Exercise RandomProgram::draw_exercise(int index, const std::vector<int>& joined) {
  const auto& [id, members] = *std::next(sets_.begin(), draw(sets_.size()));
  // Only the first two collectives support joined ranks.
  Exercise exercise{.collective = kDataCollectives[draw(joined.empty() ? 8 : 2)],
                    .dtypes = {},
                    .rows = draw(8) == 0 ? 40 : draw(4),
                    .columns = 1 + draw(3),
                    .op = kAllOps[draw(kAllOps.size())],
                    .root = members[draw(members.size())],
                    .placement = kAllPlacements[draw(kAllPlacements.size())],
                    .name = std::to_string(index),
                    .process_set = id,
                    .members = members,
                    .joined = joined,
                    .salt = draw(100)};
  for (int left = draw(3); left >= 0; --left) exercise.dtypes.push_back(kAllTypes[draw(12)]);
  return exercise;
}

}  // namespace roundel::test

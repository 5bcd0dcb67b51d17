// Random programs. All ranks draw the same one from a seed, and each runs it in an order of its
// own.
#include <random>

#include "core/media.h"
#include "support/catch.h"
#include "support/exercise.h"

namespace roundel::test {
namespace {

class RandomProgram {
 public:
  RandomProgram(Runtime& runtime, int seed)
      : runtime_(runtime), shared_(seed), own_((100 * seed) + runtime.rank()) {
    for (int rank = 0; rank < runtime.size(); ++rank) sets_[kWorld].push_back(rank);
  }

  void run_phase() {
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
    on_threads(2, [&](int thread) { perform_together(runtime_, by_thread[thread]); });
    if (refused) expect_error(ErrorCode::mismatch, {"'disputed'"}, [&] { refused->wait(); });
    if (has_join) runtime_.join();
  }

 private:
  int draw(std::size_t choices) { return static_cast<int>(shared_() % choices); }

  bool includes_me(const std::vector<int>& ranks) const {
    return std::count(ranks.begin(), ranks.end(), runtime_.rank()) > 0;
  }

  std::vector<int> some_ranks() {
    std::vector<int> ranks;
    for (int rank = 0; rank < runtime_.size(); ++rank) {
      if (draw(2) == 0) ranks.push_back(rank);
    }
    return ranks;
  }

  void toggle_set(const std::vector<int>& ranks) {
    if (ranks.empty() || ranks == sets_[kWorld]) return;
    for (const auto& [id, members] : sets_) {
      if (members != ranks && (id == kWorld || draw(4) != 0)) continue;
      runtime_.remove_process_set(id);
      sets_.erase(sets_.find(id));
      return;
    }
    sets_[runtime_.add_process_set(ranks)] = ranks;
  }

  Exercise draw_exercise(int index, const std::vector<int>& joined) {
    const auto& [id, members] = *std::next(sets_.begin(), draw(sets_.size()));
    // The first two are those that can do without a rank.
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

  Runtime& runtime_;
  std::mt19937 shared_;
  std::mt19937 own_;
  std::map<int, std::vector<int>> sets_;
};

void simulate(int seed) {
  CAPTURE(seed);
  const SettingValues settings{{"ROUNDEL_CACHE_CAPACITY", seed % 2 == 0 ? "2" : "1000"},
                               {"ROUNDEL_ALLREDUCE", seed % 3 == 0 ? "two_shot" : "auto"},
                               {"ROUNDEL_BATCH_DELAY_US", seed % 4 < 2 ? "0" : "500"}};
  const RankBody body = [&](Runtime& runtime) {
    RandomProgram program(runtime, seed);
    for (int phase = 0; phase < 6; ++phase) program.run_phase();
  };
  on_each_medium(1 + (seed % 5), body, settings);
}

TEST_CASE("Random programs give the right answers") {
  for (int seed = 1; seed <= 5; ++seed) simulate(seed);
}

TEST_CASE("Many more random programs give the right answers", "[.soak]") {
  for (int seed = 6; seed <= 100; ++seed) simulate(seed);
}

}  // namespace
}  // namespace roundel::test

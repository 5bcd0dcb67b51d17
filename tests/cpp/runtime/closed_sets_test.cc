#include <barrier>
#include <filesystem>
#include <fstream>
#include <numeric>

#include "support/catch.h"
#include "support/exercise.h"
#include "support/layouts.h"

namespace roundel::test {
namespace {

/// Opens a set of all ranks, which rank 0 numbers.
int open_set_of_all(Runtime& runtime, std::int64_t* chosen = nullptr) {
  std::int64_t number = runtime.rank() == 0 ? runtime.new_process_set_number() : 0;
  runtime.run({.collective = Collective::broadcast,
               .operands = {in_place({.data = &number, .dtype = DType::int64})}});
  if (chosen != nullptr) *chosen = number;
  std::vector<int> ranks(runtime.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return runtime.open_process_set(number, ranks);
}

TEST_CASE("Closing a set fails the operations that need this rank, and no others") {
  on_each_transport(4, [](Runtime& runtime) {
    const int set = open_set_of_all(runtime);
    const int other = open_set_of_all(runtime);
    const std::string_view phrase = "has destroyed the group of ranks [0, 1, 2, 3]";
    perform(runtime, {.process_set = set});
    if (runtime.rank() == 1) {
      const Handle open = runtime.submit(sum_request(1, "only mine", set));
      runtime.close_process_set(set);
      expect_error(ErrorCode::not_running, {"rank 1 (", phrase}, [&] { open.wait(); });
      expect_error(ErrorCode::invalid_argument, {"no process set"}, [&] { barrier(runtime, set); });
    } else if (runtime.rank() != 3) {  // The error must not wait for a member that is elsewhere.
      for (int tries = 0; tries < 2; ++tries) {
        expect_error(ErrorCode::peer_lost, {"rank 1 (", phrase}, [&] { barrier(runtime, set); });
      }
    }
    perform(runtime, {.process_set = other});
    if (runtime.rank() != 1) runtime.close_process_set(set);
    perform(runtime, {});
  });
}

TEST_CASE("What had completed on a rank that closes the set completes on the others") {
  on_each_transport(3, [](Runtime& runtime) {
    for (int step = 0; step < 8; ++step) {
      const int set = open_set_of_all(runtime);
      const Attempt first(runtime, {.collective = kDataCollectives[step],
                                    .rows = step % 2 == 0 ? 20000 : 3,
                                    .process_set = set});
      const Attempt second(
          runtime, {.collective = Collective::allgather, .rows = 20000, .process_set = set});
      const Handle handle = runtime.submit(first.request());
      const Handle cut_short = runtime.submit(second.request());
      first.check(handle);
      runtime.close_process_set(set);
      EXPECT(cut_short.poll());
    }
    barrier(runtime);
  });
}

TEST_CASE("Closing a set fails its unmatched sends and receives, at both ends") {
  std::barrier both_are_done(2);
  on_each_transport(2, [&](Runtime& runtime) {
    const int set = open_set_of_all(runtime);
    const auto message = [&](Collective collective, std::string name, int process_set) {
      Request request = sum_request(runtime.rank() + 5, std::move(name), process_set);
      request.collective = collective;
      request.root = 1 - runtime.rank();
      return runtime.submit(std::move(request));
    };
    if (runtime.rank() == 0) {
      const Handle unmatched = message(Collective::send, "unmatched", set);
      message(Collective::send, "matched", set).wait();
      runtime.close_process_set(set);
      expect_error(ErrorCode::not_running, {"destroyed"}, [&] { unmatched.wait(); });
      message(Collective::send, "later", kWorld).wait();
    } else {
      EXPECT(result_of(message(Collective::receive, "matched", set)) == Values{5});
      expect_error(ErrorCode::peer_lost, {"rank 0 (", "destroyed"},
                   [&] { message(Collective::receive, "never sent", set).wait(); });
      EXPECT(result_of(message(Collective::receive, "later", kWorld)) == Values{5});
    }
    both_are_done.arrive_and_wait();
    runtime.abort("the test is over");  // A shutdown would give the cancelled messages a second.
  });
}

TEST_CASE("Closed sets leave no descriptors or mappings behind") {
  const RankBody body = [](Runtime& runtime) {
    const auto count = [&] {
      barrier(runtime);
      std::ifstream maps("/proc/self/maps");
      std::int64_t shared = 0;
      for (std::string line; std::getline(maps, line);) {
        shared += line.find("memfd:roundel") != std::string::npos ? 1 : 0;
      }
      const std::int64_t descriptors =
          std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
      barrier(runtime);
      return std::pair(descriptors, shared);
    };
    const auto before = count();
    for (int step = 0; step < 45; ++step) {
      const int set = open_set_of_all(runtime);
      if (step % 3 == 0) perform(runtime, {.rows = 3000, .process_set = set});
      if (step % 3 == 1 && runtime.rank() == 0) runtime.submit(sum_request(1, "", set)).poll();
      runtime.close_process_set(set);
    }
    const auto after = count();
    EXPECT(after.first < before.first + 10 && after.second == before.second);
  };
  run_job({.ranks = 3}, body);
  run_job(spread_over("aba"), body);
}

TEST_CASE("A closed set's number is used again once all others are gone") {
  on_each_transport(3, [](Runtime& runtime) {
    int set = open_set_of_all(runtime);
    if (runtime.rank() == 0) {
      expect_error(ErrorCode::unsupported, {"can number no more"}, [&] {
        while (true) runtime.new_process_set_number();
      });
    }
    for (std::int64_t reuses = 1; reuses <= 4; ++reuses) {
      perform(runtime, {.rows = 3000, .process_set = set, .salt = static_cast<int>(reuses)});
      // A round that one member abandons leaves bytes behind.
      if (runtime.rank() == reuses % 3) runtime.submit(sum_request(1, "", set)).poll();
      barrier(runtime);
      runtime.close_process_set(set);
      // Rank 0 has no number until the others' notices have arrived.
      std::int64_t number = -1;
      sleep_until([&] {
        try {
          set = open_set_of_all(runtime, &number);
        } catch (const Error& error) {
          if (error.code() != ErrorCode::unsupported) throw;
        }
        return number >= 0;
      });
      EXPECT(number == reuses * 262144);
    }
    perform(runtime, {.process_set = set});
    barrier(runtime);
  });
}

TEST_CASE("Only an opened set can be closed, even after the job has failed") {
  on_each_transport(2, [](Runtime& runtime) {
    const int set = open_set_of_all(runtime);
    for (const int id : {kWorld, runtime.add_process_set({0}), set + 1}) {
      expect_error(ErrorCode::invalid_argument, {"process set"},
                   [&] { runtime.close_process_set(id); });
    }
    if (runtime.rank() == 0) {
      runtime.submit(sum_request(1));
      expect_error(ErrorCode::peer_lost, {"it gave up"}, [&] { barrier(runtime, set); });
    } else {
      runtime.run(sum_request(1));
      runtime.abort("it gave up");
    }
    runtime.close_process_set(set);
  });
}

}  // namespace
}  // namespace roundel::test

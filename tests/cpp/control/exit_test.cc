// Failures and clean exits of ranks, over shared memory and over a simulated network.

#include <atomic>

#include <unistd.h>
#include "support/catch.h"
#include "support/exercise.h"
#include "support/layouts.h"
#include "support/network.h"

namespace roundel::test {
namespace {

TEST_CASE("A rank that leaves cleanly fails only the operations that need it") {
  on_each_transport(3, [](Runtime& runtime) {
    const int without = runtime.add_process_set({0, 1});
    const int with = runtime.add_process_set({1, 2});
    if (runtime.rank() == 2) return;
    const auto misses_it = [](const std::function<void()>& call) {
      expect_error(ErrorCode::peer_lost, {"rank 2", "has exited"}, call);
    };
    const Handle open = runtime.submit(sum_request(1, "open"));
    misses_it([&] { barrier(runtime); });
    misses_it([&] { open.wait(); });
    misses_it([&] { runtime.join(); });
    if (runtime.rank() == 1) misses_it([&] { barrier(runtime, with); });
    Request message = sum_request(1);
    message.collective = Collective::receive;
    message.root = 2;
    misses_it([&] { runtime.run(message); });
    perform(runtime, {.process_set = without, .members = {0, 1}});
  });
}

TEST_CASE("A rank's exit notice arrives even if all its heartbeat peers have exited") {
  std::atomic<int> gone = 0;
  on_hosts("aaaabbbb", [&](Runtime& runtime) {
    const int with = runtime.add_process_set({0, 3, 6});
    const int without = runtime.add_process_set({0, 6});
    if (runtime.rank() != 0 && runtime.rank() != 6) {
      if (runtime.rank() == 3) sleep_until([&] { return gone == 5; });
      runtime.shutdown();
      ++gone;
      return;
    }
    expect_error(ErrorCode::peer_lost, {"rank 3", "has exited"}, [&] { barrier(runtime, with); });
    Request message = sum_request(1);
    message.collective = Collective::receive;
    message.root = 3;
    expect_error(ErrorCode::peer_lost, {"rank 3", "has exited"}, [&] { runtime.run(message); });
    perform(runtime, {.process_set = without, .members = {0, 6}});
  });
}

TEST_CASE("Every rank's error holds the first failure as data") {
  on_each_transport(3, [](Runtime& runtime) {
    if (runtime.rank() == 1) return runtime.abort("rank 7 is \x1b[2Jinnocent");
    try {
      barrier(runtime);
      EXPECT(false);
    } catch (const Error& error) {
      const Failure& failure = *error.failure();
      EXPECT(failure.kind == Failure::Kind::failed && failure.rank == 1 && failure.pid == getpid());
      EXPECT(std::string_view(error.what()).ends_with("failed: rank 7 is \\x1b[2Jinnocent"));
    }
  });
}

TEST_CASE("A rank may leave the moment that its own part is done") {
  for (int trial = 0; trial < 4; ++trial) {
    on_each_transport(4, [&](Runtime& runtime) {
      perform(runtime, {.collective = kDataCollectives[trial], .salt = trial});
    });
  }
}

TEST_CASE("A broken link is an error on every rank, in every process set") {
  Network network(1);
  JobOptions options{.ranks = 3};
  options.fabric = [&](int rank) { return network.fabric(rank); };
  std::atomic<int> ready = 0;
  run_job(options, [&](Runtime& runtime) {
    const int others = runtime.add_process_set({0, 2});
    ++ready;
    if (runtime.rank() == 1) {
      sleep_until([&] { return ready == 3; });
      network.cut(1);
      expect_error(ErrorCode::system, {"the cable is cut"}, [&] { barrier(runtime); });
      return;
    }
    const Handle unmatched = runtime.submit(sum_request(1, std::to_string(runtime.rank()), others));
    for (const auto& call : std::initializer_list<std::function<void()>>{
             [&] { unmatched.wait(); }, [&] { barrier(runtime); }}) {
      expect_error(ErrorCode::peer_lost, {"rank 1", "failed: the cable is cut"}, call);
    }
  });
}

TEST_CASE("A rank that is too busy to sleep still learns of a failure") {
  std::atomic<bool> is_busy = false;
  run_job({.ranks = 2}, [&](Runtime& runtime) {
    const int alone = runtime.add_process_set({0});
    if (runtime.rank() == 0) {
      is_busy = true;
      expect_error(ErrorCode::peer_lost, {"rank 1", "broken"}, [&] {
        while (true) barrier(runtime, alone);
      });
      return;
    }
    sleep_until([&] { return is_busy.load(); });
    Request request = sum_request(1);
    request.hooks.input_ready = []() -> bool { throw std::runtime_error("broken"); };
    expect_error(ErrorCode::system, {"broken"}, [&] { runtime.run(request); });
  });
}

TEST_CASE("Shutting down finishes operations that were never waited for") {
  std::atomic<int> submitted = 0;
  const RankBody body = [&](Runtime& runtime) {
    const Handle handle = runtime.submit(sum_request(1));
    // Shutdown waits only briefly for a rank that is late.
    const int everyone = (submitted++ / 3 + 1) * 3;
    sleep_until([&] { return submitted >= everyone; });
    runtime.shutdown();
    EXPECT(handle.poll());
    EXPECT(result_of(handle) == Values{3});
  };
  on_each_transport(3, body, {kLongBatchDelay});
}

TEST_CASE("Shutting down fails what cannot finish, and wakes the threads that wait for it") {
  std::optional<Handle> survivor;
  std::atomic<bool> is_down = false;
  run_job({.ranks = 2}, [&](Runtime& runtime) {
    if (runtime.rank() == 1) {
      sleep_until([&] { return is_down.load(); });
      return;
    }
    survivor = runtime.submit(sum_request(1, "alone"));
    on_threads(4, [&](int thread) {
      if (thread < 2) runtime.shutdown();
      expect_error(ErrorCode::not_running, {"shut down"}, [&] { survivor->wait(); });
      is_down = true;
    });
    expect_error(ErrorCode::not_running, {}, [&] { barrier(runtime); });
    expect_error(ErrorCode::not_running, {}, [&] { runtime.join(); });
  });
  expect_error(ErrorCode::not_running, {}, [&] { survivor->wait(); });
}

TEST_CASE("Shutting down races safely with threads that go on submitting") {
  for (int trial = 0; trial < 5; ++trial) {
    run_job({.ranks = 1}, [](Runtime& runtime) {
      std::atomic<int> steps = 0;
      on_threads(3, [&](int thread) {
        if (thread == 0) {
          sleep_until([&] { return steps > 10; });
          runtime.shutdown();
          return;
        }
        expect_error(ErrorCode::not_running, {}, [&] {
          for (;; ++steps) runtime.submit(sum_request(1)).wait();
        });
      });
    });
  }
}

}  // namespace
}  // namespace roundel::test

#include <atomic>
#include <thread>

#include "control/health/gossip.h"
#include "runtime/watchdog/deadlock.h"
#include "support/catch.h"
#include "support/exercise.h"
#include "support/layouts.h"
#include "support/network.h"

namespace roundel::test {
namespace {

using namespace std::chrono_literals;

const SettingValues kShortDeadlockTimeout{{"ROUNDEL_DEADLOCK_TIMEOUT", "0.02"},
                                          {"ROUNDEL_CALLER_THREADS", "1"}};

TEST_CASE("A deadlock lists what each rank waits for") {
  const RankBody body = [](Runtime& runtime) {
    const Handle extra = runtime.submit(sum_request(1, runtime.rank() == 1 ? "extra" : "usual"));
    expect_error(ErrorCode::stalled,
                 {"rank 1 (", "): waiting for allreduce 'odd'; submitted allreduce 'extra'",
                  "ranks 0, 2-3: waiting for allreduce 'common'; submitted allreduce 'usual'"},
                 [&] { runtime.run(sum_request(1, runtime.rank() == 1 ? "odd" : "common")); });
  };
  on_each_transport(4, body, kShortDeadlockTimeout);
}

TEST_CASE("A ring of process sets is a deadlock") {
  const RankBody body = [](Runtime& runtime) {
    const std::array sets{runtime.add_process_set({0, 1}), runtime.add_process_set({1, 2}),
                          runtime.add_process_set({0, 2})};
    expect_error(ErrorCode::stalled, {"set of ranks 0-1", "set of ranks 1-2", "set of ranks 0, 2"},
                 [&] { barrier(runtime, sets[runtime.rank()]); });
  };
  on_each_transport(3, body, kShortDeadlockTimeout);
}

TEST_CASE("A deadlock is found among the ranks that have not left") {
  const RankBody body = [](Runtime& runtime) {
    runtime.add_process_set({0, 1});
    if (runtime.rank() == 2) return;
    Request message = sum_request(1);
    message.collective = Collective::receive;
    message.root = 1 - runtime.rank();
    expect_error(ErrorCode::stalled, {"from rank 0 to rank 1", "from rank 1 to rank 0"},
                 [&] { runtime.run(message); });
  };
  on_each_transport(3, body, kShortDeadlockTimeout);
}

TEST_CASE("A job goes on while a thread or a late input could still save it") {
  SettingValues settings{{"ROUNDEL_DEADLOCK_TIMEOUT", "0.02"}, {"ROUNDEL_LOG_LEVEL", "error"}};
  const RankBody with_thread = [](Runtime& runtime) {
    on_threads(2, [&](int thread) {
      if (thread == 1) std::this_thread::sleep_for(100ms);
      perform(runtime, {.name = std::to_string((thread + runtime.rank()) % 2)});
    });
  };
  on_each_transport(2, with_thread, settings);

  const RankBody with_late_input = [](Runtime& runtime) {
    Request request = sum_request(1);
    const auto ready = std::chrono::steady_clock::now() + (runtime.rank() * 100ms);
    request.hooks.input_ready = [ready] { return std::chrono::steady_clock::now() >= ready; };
    runtime.run(request);
  };
  on_each_transport(2, with_late_input, kShortDeadlockTimeout);
}

TEST_CASE("The stall timeout names the missing ranks and the tensors") {
  for (const std::string layout : {"aaa", "abb"}) {
    std::atomic<int> failed = 0;
    const RankBody body = [&](Runtime& runtime) {
      if (runtime.rank() == 1) sleep_until([&] { return failed == 2; });
      const Handle first = runtime.submit(sum_request(1, "weight"));
      expect_error(
          ErrorCode::stalled,
          {"ROUNDEL_STALL_TIMEOUT", "allreduce 'weight', allreduce 'bias' have waited", "rank 1 ("},
          [&] { runtime.run(sum_request(1, "bias")); });
      ++failed;
    };
    on_hosts(layout, body, {{"ROUNDEL_STALL_TIMEOUT", "0.2"}});
  }
}

TEST_CASE("The stall timeout ignores an operation that no thread waits for") {
  const RankBody body = [](Runtime& runtime) {
    if (runtime.rank() == 1) std::this_thread::sleep_for(700ms);
    const Handle rare = runtime.submit(sum_request(1, "rare"));
    if (runtime.rank() == 0) sleep_until([&] { return rare.ready(); });
    rare.wait();
  };
  run_job({.ranks = 2, .settings = {{"ROUNDEL_STALL_TIMEOUT", "0.2"}}}, body);
}

TEST_CASE("A transfer that moves no byte fails, although the heartbeats go on") {
  Network network(1);
  JobOptions options = spread_over("ab");
  options.settings = {{"ROUNDEL_PEER_TIMEOUT", "3"}};
  options.fabric = [&](int rank) { return network.fabric(rank); };
  run_job(options, [&](Runtime& runtime) {
    Request request = sum_request(1, "weight");
    request.collective = Collective::allgather;
    std::array<double, 2> output{};
    // The hook runs once the ranks have matched the operation.
    request.hooks.allocate_output = [&](std::size_t, DType, const Dims&) {
      if (runtime.rank() == 1) network.swallow(1);
      return output.data();
    };
    expect_error(ErrorCode::stalled, {"allgather 'weight' has moved no byte"}, [&] {
      runtime.run(request);
      barrier(runtime);
    });
  });
}

TEST_CASE("A joined rank is not stalled while the others are at work") {
  const RankBody body = [](Runtime& runtime) {
    runtime.add_process_set({0, 1});
    const auto end = std::chrono::steady_clock::now() + 1500ms;
    while (runtime.rank() == 2 && std::chrono::steady_clock::now() < end) {
      perform(runtime, {.joined = {0, 1}});
      std::this_thread::sleep_for(10ms);
    }
    runtime.join();
  };
  run_job({.ranks = 3, .settings = {{"ROUNDEL_STALL_TIMEOUT", "1"}}}, body);
}

TEST_CASE("Wait states that a delayed message could explain are no deadlock") {
  const auto is_deadlock = [](Phase phase, std::uint64_t rounds) {
    const ControllerId world{2, 0, 1};
    const std::array<WaitState, 2> wait_states{
        WaitState{{{"a", world, ""}}, {{world, 5, Phase::posted, {{0, 1}}}}},
        WaitState{{{"b", world, ""}}, {{world, rounds, phase, {{0, 1}}}}}};
    return !find_deadlock(0, [&](int rank) { return &wait_states.at(rank); }).empty();
  };
  CHECK(is_deadlock(Phase::idle, 5));
  CHECK_FALSE(is_deadlock(Phase::idle, 4));
  for (const Phase phase :
       {Phase::preparing, Phase::listening, Phase::posted, Phase::transferring}) {
    CHECK_FALSE(is_deadlock(phase, 5));
  }
}

TEST_CASE("Gossip keeps the newest entry, whatever the order of arrival") {
  Gossip author(0, 2, [] {});
  Gossip reader(1, 2, [] {});
  std::uint64_t stamp = 0;
  author.post(Topic::answer, "old");
  const std::string old = author.updates_since(stamp).at(0);
  author.post(Topic::answer, "new");
  reader.add_message(author.updates_since(stamp).at(0));
  reader.add_message(old);
  CHECK(reader.read(Topic::answer, 0) == "new");
  CHECK(reader.update_count(Topic::answer) == 1);
  CHECK(author.updates_since(stamp).empty());
  CHECK_THROWS_AS(reader.add_message(std::string(40, '\x7f')), Error);
}

}  // namespace
}  // namespace roundel::test

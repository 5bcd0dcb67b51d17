// Tests what every transport must do, through the public interface. ROUNDEL_TRANSPORT and the other
// settings select the transport.
//
//     test_conformance [--small]           runs one rank of a job, under any launcher
//     test_conformance [--small] LAYOUT    forks a job with one rank for each letter
//
// The letter names the host, so "aab" is two ranks on one host and one on another. --small is for
// emulated hardware. Rank 0 prints "conforms" if all went well.
#include <fmt/core.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "support/exercise.h"
#include "support/expect.h"

namespace roundel::test {
namespace {

void every_collective(Runtime& runtime) {
  for (int salt = 0; const Collective collective : kDataCollectives) {
    for (const Placement placement : kAllPlacements) {
      ++salt;
      perform(runtime, {.collective = collective,
                        .dtypes = {DType::float32, kAllTypes[salt % 12]},
                        .rows = salt % 5,
                        .op = kAllOps[salt % kAllOps.size()],
                        .root = salt % runtime.size(),
                        .placement = placement,
                        .salt = salt});
    }
  }
}

/// Uses two process sets at once, so that some streams are full while others must keep moving.
void long_messages(Runtime& runtime, std::int64_t columns) {
  const std::vector<int> ends{0, runtime.size() - 1};
  const bool has_set = runtime.size() > 2;
  const int set = has_set ? runtime.add_process_set(ends) : kWorld;
  for (int salt = 0; const Collective collective : std::span(kDataCollectives).first(5)) {
    std::vector<Exercise> exercises{{.collective = collective,
                                     .dtypes = {DType::float64},
                                     .rows = 3,
                                     .columns = columns,
                                     .root = ++salt % runtime.size(),
                                     .placement = Placement::in_place}};
    if (has_set && std::ranges::count(ends, runtime.rank()) > 0) {
      exercises.push_back({.rows = columns, .columns = 1, .process_set = set, .members = ends});
    }
    perform_together(runtime, exercises);
  }
  if (has_set) runtime.remove_process_set(set);
}

void fused_in_any_order(Runtime& runtime) {
  std::vector<Exercise> exercises(24);
  for (int i = 0; i < std::ssize(exercises); ++i) {
    exercises[i] = {.rows = 1 + (i % 3 * 400), .columns = 1, .name = std::to_string(i), .salt = i};
  }
  std::ranges::rotate(exercises, exercises.begin() + (5 * runtime.rank() % 24));
  perform_together(runtime, exercises);
}

void send_around_ring(Runtime& runtime) {
  const int left = (runtime.rank() + runtime.size() - 1) % runtime.size();
  Request message = sum_request(runtime.rank());
  message.collective = Collective::send;
  message.root = (runtime.rank() + 1) % runtime.size();
  const Handle sent = runtime.submit(message);
  message = sum_request(-1);
  message.collective = Collective::receive;
  message.root = left;
  EXPECT(result_of(runtime.run(message)) == Values{1.0 * left});
  sent.wait();
}

void disagreement_and_join(Runtime& runtime) {
  Request request = sum_request(1, "disputed");
  request.prescale = runtime.rank();
  expect_error(ErrorCode::mismatch, {"'disputed'", "prescale"}, [&] { runtime.run(request); });
  if (runtime.rank() != 0) perform(runtime, {.rows = 4000, .joined = {0}});
  EXPECT(runtime.join() != 0);
}

/// The other ranks sleep while they wait for a late one. After it exits they get an error, not a
/// hang.
void lateness_and_exit(Runtime& runtime) {
  const bool is_last = runtime.rank() == runtime.size() - 1;
  if (is_last) std::this_thread::sleep_for(std::chrono::milliseconds(200));
  perform(runtime, {});
  if (is_last) return;
  const std::string name = fmt::format("rank {}", runtime.size() - 1);
  expect_error(ErrorCode::peer_lost, {name, "has exited"}, [&] { barrier(runtime); });
}

int run_rank(const Config& config, bool is_small) {
  try {
    Runtime runtime(config);
    EXPECT(runtime.size() > 1);
    every_collective(runtime);
    long_messages(runtime, is_small ? 12001 : 100001);
    fused_in_any_order(runtime);
    send_around_ring(runtime);
    disagreement_and_join(runtime);
    lateness_and_exit(runtime);
    if (runtime.rank() == 0) fmt::print("conforms\n");
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "failed: {}\n", error.what());
    return 1;
  }
}

int fork_job(std::string_view layout, bool is_small) {
  std::vector<Config> configs = thread_configs(static_cast<int>(layout.size()));
  for (std::size_t rank = 0; rank < layout.size(); ++rank) {
    configs[rank].settings["ROUNDEL_HOST_ID"] = layout[rank];
    if (fork() == 0) return run_rank(configs[rank], is_small);
  }
  int failures = 0;
  for (int status = 0; wait(&status) > 0;) failures += status != 0 ? 1 : 0;
  return failures;
}

}  // namespace
}  // namespace roundel::test

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that fails the test too.
  std::vector<std::string_view> words(argv + 1, argv + argc);
  const bool is_small = std::erase(words, "--small") > 0;
  return words.empty() ? roundel::test::run_rank({}, is_small)
                       : roundel::test::fork_job(words[0], is_small);
}

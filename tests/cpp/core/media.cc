#include "core/media.h"

#include <future>
#include <thread>

#include "core/network.h"
#include "support/catch.h"

namespace roundel::test {

void on_both_media(int ranks, const RankBody& body, const SettingValues& settings) {
  CAPTURE(ranks);
  {
    INFO("over shared memory");
    run_job({.ranks = ranks, .settings = settings}, body);
  }
  INFO("over the simulated network");
  Network network(ranks);
  JobOptions options{.ranks = ranks, .settings = settings};
  options.link = [&](int rank) { return network.link(rank); };
  run_job(options, body);
}

void on_all_sizes(const RankBody& body, const SettingValues& settings) {
  for (int ranks = 1; ranks <= 5; ++ranks) on_both_media(ranks, body, settings);
}

void on_threads(int count, const std::function<void(int thread)>& body) {
  std::vector<std::future<void>> threads;
  threads.reserve(count);
  for (int thread = 0; thread < count; ++thread) {
    threads.push_back(std::async(std::launch::async, body, thread));
  }
  for (auto& thread : threads) thread.get();
}

void sleep_until(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::microseconds(200));
}

}  // namespace roundel::test

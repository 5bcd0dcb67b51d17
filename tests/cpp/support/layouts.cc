#include "support/layouts.h"

#include <future>
#include <thread>

#include "support/catch.h"
#include "support/network.h"

namespace roundel::test {

JobOptions spread_over(const std::string& layout) {
  return {.ranks = static_cast<int>(layout.size()), .rank_settings = [layout](int rank) {
            return SettingValues{{"ROUNDEL_HOST_ID", {layout[rank]}}};
          }};
}

void on_hosts(const std::string& layout, const RankBody& body, const SettingValues& settings) {
  CAPTURE(layout);
  Network network(layout.size());
  JobOptions options = spread_over(layout);
  options.settings = settings;
  options.fabric = [&](int rank) { return network.fabric(rank); };
  run_job(options, body);
}

void on_each_transport(int ranks, const RankBody& body, const SettingValues& settings) {
  CAPTURE(ranks);
  run_job({.ranks = ranks, .settings = settings}, body);
  if (ranks == 1) return;
  on_hosts(std::string(ranks, 'a'), body, settings);
  on_hosts(std::string("abacbdddefgaabhij").substr(0, ranks), body, settings);
}

void on_all_sizes(const RankBody& body, const SettingValues& settings) {
  for (int ranks = 1; ranks <= 5; ++ranks) on_each_transport(ranks, body, settings);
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

// Runs one test body over each transport and placement of ranks on hosts.
#pragma once

#include "support/job.h"

namespace roundel::test {

using RankBody = std::function<void(Runtime&)>;

/// With this setting, an operation starts only on a wait or a poll, so bursts are always fused.
inline const SettingValues::value_type kLongBatchDelay{"ROUNDEL_BATCH_DELAY_US", "1000000"};

/// One letter for each rank, which names its host.
JobOptions spread_over(const std::string& layout);
/// Over a `Network` between the hosts, or between the ranks if there is one host.
void on_hosts(const std::string& layout, const RankBody& body, const SettingValues& settings = {});
/// On one host over shared memory and over a `Network`, and then on uneven hosts.
void on_each_transport(int ranks, const RankBody& body, const SettingValues& settings = {});
/// The same with 1 to 5 ranks.
void on_all_sizes(const RankBody& body, const SettingValues& settings = {});

/// Runs `body` on that many threads, and rethrows what one of them throws.
void on_threads(int count, const std::function<void(int thread)>& body);
/// Sleeps until the condition holds, without making progress on the runtime's operations.
void sleep_until(const std::function<bool()>& condition);

}  // namespace roundel::test

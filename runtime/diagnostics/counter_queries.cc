#include "runtime/diagnostics/counter_queries.h"

#include <fmt/format.h>

#include "runtime/diagnostics/stragglers.h"

namespace roundel {
namespace {

std::string counters_json(const RankCounters& answer, bool is_straggler) {
  const Counters& totals = answer.totals;
  const Rates recent = answer.rates();
  return fmt::format(
      R"({{"rank":{},"is_straggler":{},"uptime_seconds":{},"steps":{},"finished":{},"failures":{},)"
      R"("in_flight":{},"bytes":{},"peer_wait_seconds":{},"transfer_seconds":{},)"
      R"("blocked_seconds":{},"steps_per_second":{},"operations_per_second":{},)"
      R"("bytes_per_second":{},"waiting_share":{},{}}})",
      answer.rank, is_straggler, totals.time, totals.steps, totals.operations + totals.failures,
      totals.failures, totals.in_flight, totals.bytes, totals.peer_wait_seconds,
      totals.transfer_seconds, totals.blocked_seconds, recent.steps_per_second,
      recent.operations_per_second, recent.bytes_per_second, recent.waiting_share,
      answer.activity_json);
}

}  // namespace

Task<> serve_counters(MessageSocket& client, CounterCollector& collector) {
  const std::vector<RankCounters> answers = co_await collector.collect();
  const std::vector<int> stragglers = Stragglers::among(answers).ranks;
  for (const RankCounters& answer : answers) {
    client.send(counters_json(answer, index_of(stragglers, answer.rank) >= 0));
  }
}

}  // namespace roundel

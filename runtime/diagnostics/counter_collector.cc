#include "runtime/diagnostics/counter_collector.h"

#include <algorithm>
#include <map>

#include "base/errors.h"
#include "base/wire.h"
#include "runtime/diagnostics/dump.h"

namespace roundel {
namespace {

constexpr int kRangesPerRank = 8;
constexpr Seconds kTimeToCollect{2};
constexpr Seconds kTimeUntilBypass{0.4};
constexpr Seconds kReadingInterval{1};
/// The rates cover this many intervals.
constexpr std::size_t kReadingsKept = 10;

std::string encode_counters(const RankCounters& answer) {
  Writer writer;
  writer.put(answer.rank).put(answer.earlier).put(answer.totals).put_text(answer.activity_json);
  for (const SetUse& use : answer.sets) writer.put(use.first_member).put(use.operation);
  return writer.bytes();
}

RankCounters decode_counters(std::string_view encoded, int size) {
  Reader reader(encoded);
  RankCounters answer{reader.get<int>(), reader.get<Counters>(), reader.get<Counters>()};
  answer.activity_json = reader.get_text();
  while (!reader.done()) answer.sets.push_back({reader.get<int>(), reader.get<std::int64_t>()});
  if (answer.rank < 0 || answer.rank >= size) {
    fail(ErrorCode::system, "a peer sends the counters of a rank that does not exist");
  }
  return answer;
}

}  // namespace

void CounterCollector::sample() {
  const Counters counters = recorder_.counters();
  if (Seconds(counters.time - readings_.back().time) < kReadingInterval) return;
  readings_.push_back(counters);
  if (readings_.size() > kReadingsKept) readings_.pop_front();
}

Task<std::vector<RankCounters>> CounterCollector::collect() {
  const int size = context_.topology.size();
  const auto query = std::make_shared<Query>(Query{after(kTimeToCollect)});
  split_and_ask(query, 0, size);
  std::map<int, RankCounters> by_rank;
  while (std::ssize(by_rank) < size && Clock::now() < query->deadline) {
    co_await until([&] { return !query->answers.empty() || reactor_.is_past(query->deadline); });
    for (const std::string& encoded : std::exchange(query->answers, {})) {
      const RankCounters answer = decode_counters(encoded, size);
      by_rank[answer.rank] = answer;
    }
  }
  query->deadline = Clock::now();
  std::vector<RankCounters> answers;
  answers.reserve(by_rank.size());
  for (auto& [rank, answer] : by_rank) answers.push_back(std::move(answer));
  co_return answers;
}

Task<> CounterCollector::serve(MessageSocket& parent, std::string argument) {
  const auto query = std::make_shared<Query>(Query{after(kTimeToCollect)});
  answer_for(query, std::min(Reader(argument).get<int>(), context_.topology.size()));
  // The parent sends nothing more. It disconnects once it has all that it needs.
  const auto is_over = [&] {
    return parent.has_message_or_ended() || reactor_.is_past(query->deadline);
  };
  do {
    for (const std::string& encoded : std::exchange(query->answers, {})) parent.send(encoded);
    co_await until([&] { return is_over() || !query->answers.empty(); });
  } while (!is_over());
  query->deadline = Clock::now();
}

void CounterCollector::answer_for(const std::shared_ptr<Query>& query, int end) {
  const int rank = context_.topology.rank;
  RankCounters answer{rank, readings_.front(), recorder_.counters()};
  Snapshot activity = recorder_.snapshot(0, 1);
  for (const SetRecord& set : std::exchange(activity.sets, {})) {
    answer.sets.push_back({set.members.front(), set.latest});
  }
  answer.activity_json = snapshot_json(activity);
  query->answers.push_back(encode_counters(answer));
  split_and_ask(query, rank + 1, end);
}

void CounterCollector::split_and_ask(const std::shared_ptr<Query>& query, int begin, int end) {
  const int length = (end - begin + kRangesPerRank - 1) / kRangesPerRank;
  for (int first = begin; first < end; first += length) {
    reactor_.spawn(ask(query, first, std::min(first + length, end)));
  }
}

Task<> CounterCollector::ask(std::shared_ptr<Query> query, int begin, int end) {
  if (begin == context_.topology.rank) {
    answer_for(query, end);
    co_return;
  }
  const auto has_answered = std::make_shared<bool>(false);
  if (begin + 1 < end) reactor_.spawn(bypass_if_silent(query, begin, end, has_answered));
  const std::function<bool()> is_over = [&] { return reactor_.is_past(query->deadline); };
  Socket socket = co_await connect_to_debug_server(reactor_, context_, begin, is_over);
  if (!socket) co_return;
  MessageSocket child(reactor_, std::move(socket));
  child.send(std::string(kRangeCountersRequest) + Writer().put(end).bytes());
  while (std::optional<std::string> encoded = co_await receive_message(child, is_over)) {
    *has_answered = true;
    query->answers.push_back(std::move(*encoded));
  }
}

Task<> CounterCollector::bypass_if_silent(std::shared_ptr<Query> query, int begin, int end,
                                          std::shared_ptr<const bool> has_answered) {
  const Clock::time_point deadline = after(kTimeUntilBypass);
  co_await until([&] { return *has_answered || reactor_.is_past(deadline); });
  if (!*has_answered && Clock::now() < query->deadline) split_and_ask(query, begin + 1, end);
}

}  // namespace roundel

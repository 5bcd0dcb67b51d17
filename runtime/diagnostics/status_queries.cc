#include "runtime/diagnostics/status_queries.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/errors.h"
#include "base/failure.h"
#include "base/process.h"
#include "base/wire.h"
#include "runtime/diagnostics/json_text.h"
#include "runtime/watchdog/wait_state.h"

namespace roundel {
namespace {

constexpr std::int64_t kOpenOperationsShown = 16;
constexpr std::size_t kLongestTokens = 1024;
constexpr std::size_t kLongestReason = 8192;
constexpr Seconds kAnswerPollInterval{0.02};

enum class QueryKind : std::uint8_t { status, dump, dump_for_failure };

/// `text` is a token for the answers to repeat, or else the failure's message.
Writer encode_query(QueryKind kind, std::string_view text, ErrorCode code = ErrorCode::system) {
  return Writer().put(kind).put(code).put_text(text.substr(0, kLongestReason));
}

}  // namespace

void ask_all_to_dump(StatusStore& status_store, const Error& failure) {
  Writer encoded = encode_query(QueryKind::dump_for_failure, failure.what(), failure.code());
  if (const auto& cause = failure.failure()) {
    write_failure(encoded, {cause->kind, cause->rank, cause->host, cause->pid});
  }
  status_store.post(Topic::question, encoded.view());
}

StatusQueries::StatusQueries(Reactor& reactor, StatusStore& status_store, const Topology& topology,
                             const Recorder& recorder, Dumper& dumper, const StackResponder& stacks)
    : reactor_(reactor),
      status_store_(status_store),
      topology_(topology),
      recorder_(recorder),
      dumper_(dumper),
      stacks_(stacks),
      queries_(topology.size()) {}

Task<> StatusQueries::serve(MessageSocket& connection, bool wants_dumps) {
  // A new entry replaces the last, so this query must also cover those of earlier clients.
  dump_clients_ += wants_dumps ? 1 : 0;
  own_token_ = random_token();
  status_store_.post(
      Topic::question,
      encode_query(dump_clients_ > 0 ? QueryKind::dump : QueryKind::status, own_token_).view());
  answer_queries();
  std::vector<int> unanswered = topology_.everyone();
  while (!connection.has_ended()) {
    std::erase_if(unanswered, [&](int rank) {
      const std::string encoded = status_store_.read(Topic::answer, rank);
      const std::size_t json = encoded.find('{');
      const bool has_answered = encoded.find(own_token_) < json;
      if (has_answered) connection.send(std::string_view(encoded).substr(json));
      return has_answered;
    });
    const Clock::time_point next = after(kAnswerPollInterval);
    co_await until([&] { return connection.has_message_or_ended() || reactor_.is_past(next); });
    if (connection.take_message()) break;
  }
  dump_clients_ -= wants_dumps ? 1 : 0;
}

void StatusQueries::answer_queries() {
  const std::uint64_t version = status_store_.update_count(Topic::question);
  if (std::exchange(version_, version) == version) return;
  bool is_asked = false;
  bool wants_dump = false;
  for (int rank = 0; rank < topology_.size(); ++rank) {
    std::string encoded = status_store_.read(Topic::question, rank);
    if (encoded == queries_[rank]) continue;
    queries_[rank] = std::move(encoded);
    Reader reader(queries_[rank]);
    const auto kind = reader.get<QueryKind>();
    const auto code = reader.get<ErrorCode>();
    const std::string text(reader.get_text());
    if (kind == QueryKind::dump_for_failure) {
      const std::string message = topology_.describe(rank) + " reports: " + text;
      const auto cause = reader.done() ? nullptr : std::make_shared<Failure>(read_failure(reader));
      if (dumper_.note_failure({code, message, cause}, false)) dump_json();
      continue;
    }
    tokens_ = text + tokens_.substr(0, kLongestTokens);
    is_asked = true;
    wants_dump |= kind == QueryKind::dump;
  }
  if (is_asked) status_store_.post(Topic::answer, tokens_ + answer(wants_dump));
}

std::string StatusQueries::dump_json() const {
  try {
    return R"(,"dump":)" + json_text(dumper_.dump());
  } catch (const Error& error) {
    return R"(,"dump_error":)" + json_text(error.what());
  }
}

// The locations come from the wait state, which the watchdog publishes once a rank has been blocked
// for a while.
std::string StatusQueries::locations_json() const {
  std::vector<std::string> locations;
  const std::string encoded = status_store_.read(Topic::wait_state, topology_.rank);
  const WaitState wait_state = WaitState::decode(encoded, topology_.size()).value_or(WaitState());
  for (const BlockedThread& blocked_thread : wait_state.blocked_threads) {
    if (!blocked_thread.location.empty()) locations.push_back(json_text(blocked_thread.location));
  }
  return fmt::format("[{}]", fmt::join(locations, ","));
}

std::string StatusQueries::answer(bool wants_dump) const {
  Snapshot snapshot = recorder_.snapshot(1, kOpenOperationsShown);
  // An entry's size is limited. Include only the sets with open operations, and leave out the
  // global set, whose ranks are known.
  std::erase_if(snapshot.sets, [&](const SetRecord& set) {
    return std::ssize(set.members) == topology_.size() ||
           std::ranges::none_of(snapshot.operations, [&](const OperationRecord& entry) {
             return !entry.ended && entry.order.set == set.name;
           });
  });
  const Stats& stats = snapshot.stats;
  return fmt::format(
      R"({{{},"finished":{},"in_flight":{},"blocked_threads":{},"blocked_at":{},"stacks":{},"failure":{},{}{}}})",
      rank_identity_json(topology_, topology_.rank), stats.operations + stats.failures,
      stats.in_flight, snapshot.blocked_threads,
      snapshot.blocked_threads > 0 ? locations_json() : "[]", json_text(stacks_.own_stacks()),
      dumper_.failure_json(), snapshot_json(snapshot), wants_dump ? dump_json() : "");
}

}  // namespace roundel

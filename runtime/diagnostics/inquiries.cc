#include "runtime/diagnostics/inquiries.h"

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

constexpr int kStatusVersion = 1;
constexpr std::int64_t kOpenOperationsShown = 16;
constexpr std::size_t kLongestTokens = 1024;
constexpr std::size_t kLongestReason = 8192;
constexpr Seconds kAnswerBeat{0.02};

enum class Wish : std::uint8_t { status, dump, dump_for_failure };

/// `text` is a token for the answers to repeat, or else the failure's message.
Writer question_note(Wish wish, std::string_view text, ErrorCode code = ErrorCode::system) {
  return Writer().put(wish).put(code).put_text(text.substr(0, kLongestReason));
}

}  // namespace

void ask_all_to_dump(StatusStore& status_store, const Error& failure) {
  Writer note = question_note(Wish::dump_for_failure, failure.what(), failure.code());
  if (const auto& cause = failure.failure()) {
    write_failure(note, {cause->kind, cause->rank, cause->host, cause->pid});
  }
  status_store.post(Topic::question, note.view());
}

Inquiries::Inquiries(Reactor& reactor, StatusStore& status_store, const Topology& topology,
                     const Recorder& recorder, Dumper& dumper, const StackResponder& stacks)
    : reactor_(reactor),
      status_store_(status_store),
      topology_(topology),
      recorder_(recorder),
      dumper_(dumper),
      stacks_(stacks),
      questions_(topology.size()) {}

Task<> Inquiries::serve(MessageSocket& line, bool wants_dumps) {
  line.say(roster());
  // A note replaces the last, so this question also stands for those of earlier callers.
  callers_for_dumps_ += wants_dumps ? 1 : 0;
  own_token_ = random_token();
  status_store_.post(
      Topic::question,
      question_note(callers_for_dumps_ > 0 ? Wish::dump : Wish::status, own_token_).view());
  answer_questions();
  std::vector<int> silent = topology_.everyone();
  while (!line.has_ended()) {
    std::erase_if(silent, [&](int rank) {
      const std::string note = status_store_.read(Topic::answer, rank);
      const std::size_t json = note.find('{');
      const bool has_answered = note.find(own_token_) < json;
      if (has_answered) line.say(std::string_view(note).substr(json));
      return has_answered;
    });
    const Clock::time_point next = after(kAnswerBeat);
    co_await until([&] { return line.has_message_or_ended() || reactor_.is_past(next); });
    if (line.take_message()) break;
  }
  callers_for_dumps_ -= wants_dumps ? 1 : 0;
}

void Inquiries::answer_questions() {
  const std::uint64_t edition = status_store_.edition(Topic::question);
  if (std::exchange(edition_, edition) == edition) return;
  bool is_asked = false;
  bool wants_dump = false;
  for (int rank = 0; rank < topology_.size(); ++rank) {
    std::string note = status_store_.read(Topic::question, rank);
    if (note == questions_[rank]) continue;
    questions_[rank] = std::move(note);
    Reader reader(questions_[rank]);
    const auto wish = reader.get<Wish>();
    const auto code = reader.get<ErrorCode>();
    const std::string text(reader.get_text());
    if (wish == Wish::dump_for_failure) {
      const std::string message = topology_.describe(rank) + " reports: " + text;
      const auto cause = reader.done() ? nullptr : std::make_shared<Failure>(read_failure(reader));
      if (dumper_.note_failure({code, message, cause}, false)) dump_json();
      continue;
    }
    tokens_ = text + tokens_.substr(0, kLongestTokens);
    is_asked = true;
    wants_dump |= wish == Wish::dump;
  }
  if (is_asked) status_store_.post(Topic::answer, tokens_ + answer(wants_dump));
}

std::string Inquiries::roster() const {
  std::vector<std::string> ranks;
  for (int rank = 0; rank < topology_.size(); ++rank) {
    ranks.push_back("{" + whereabouts_json(topology_, rank) + "}");
  }
  return fmt::format(R"({{"format":"roundel-status","version":{},"job":"{}","ranks":[{}]}})",
                     kStatusVersion, topology_.name, fmt::join(ranks, ","));
}

std::string Inquiries::dump_json() const {
  try {
    return R"(,"dump":)" + json_text(dumper_.dump());
  } catch (const Error& error) {
    return R"(,"dump_error":)" + json_text(error.what());
  }
}

// The watchdog asks for them, once a rank has stood still for a while.
std::string Inquiries::locations_json() const {
  std::vector<std::string> locations;
  const std::string note = status_store_.read(Topic::wait_state, topology_.rank);
  const WaitState wait_state = WaitState::decode(note, topology_.size()).value_or(WaitState());
  for (const BlockedThread& blocked_thread : wait_state.blocked_threads) {
    if (!blocked_thread.location.empty()) locations.push_back(json_text(blocked_thread.location));
  }
  return fmt::format("[{}]", fmt::join(locations, ","));
}

std::string Inquiries::answer(bool wants_dump) const {
  Snapshot snapshot = recorder_.snapshot(1, kOpenOperationsShown);
  // A note is short. Only the sets in use go in it, and not the world, whose ranks are known.
  std::erase_if(snapshot.sets, [&](const SetLog& set) {
    return std::ssize(set.members) == topology_.size() ||
           std::ranges::none_of(snapshot.operations, [&](const Entry& entry) {
             return !entry.ended && entry.serial.set == set.name;
           });
  });
  const Stats& stats = snapshot.stats;
  return fmt::format(
      R"({{{},"finished":{},"in_flight":{},"blocked_threads":{},"blocked_at":{},"stacks":{},"failure":{},{}{}}})",
      whereabouts_json(topology_, topology_.rank), stats.operations + stats.failures,
      stats.in_flight, snapshot.blocked_threads,
      snapshot.blocked_threads > 0 ? locations_json() : "[]", json_text(stacks_.own_stacks()),
      dumper_.failure_json(), snapshot_json(snapshot), wants_dump ? dump_json() : "");
}

}  // namespace roundel

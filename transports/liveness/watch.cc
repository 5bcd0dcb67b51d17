#include "transports/liveness/watch.h"

#include "transports/departure.h"
#include "transports/heartbeat.h"
#include "transports/tcp/conversation.h"

namespace roundel {
namespace {

/// The higher rank of two calls only if the lower has not, which saves a connection.
constexpr Seconds kTimeToBeCalled{1};
/// How long a farewell may take to come by way of other ranks.
constexpr Seconds kTimeAfterHangingUp{0.2};
constexpr Seconds kTimeAfterRefusing{2};
constexpr Seconds kTimeToSayFarewell{1};

/// The first byte of a remark. A heartbeat has none.
constexpr char kFarewellRemark = 'f';
constexpr char kNoteRemark = 'n';

/// Spawning it has the reactor look at every task's condition again.
Task<> nudge() { co_return; }

}  // namespace

Watch::Watch(const Topology& topology, Switchboard& switchboard, Reactor& reactor,
             Doorbell& doorbell, Seconds timeout)
    : topology_(topology),
      switchboard_(switchboard),
      reactor_(reactor),
      doorbell_(doorbell),
      timeout_(timeout),
      gossip_(topology.rank, topology.size(), [this] { reactor_.spawn(nudge()); }) {}

void Watch::follow(int peer) {
  if (followed_.insert(peer).second) reactor_.spawn(call(peer));
}

Task<> Watch::call(int peer) {
  const auto is_needless = [&] {
    return acquainted_.contains(peer) || gone_.contains(peer) || is_leaving_;
  };
  const Clock::time_point turn = after(peer < topology_.rank ? kTimeToBeCalled : Seconds(0));
  co_await until([&] { return is_needless() || reactor_.is_past(turn); });
  if (is_needless()) co_return;
  const std::string problem = co_await dial(peer);
  if (problem.empty()) co_return;
  co_await miss(peer, unreachable_reason(topology_, peer, problem), kTimeAfterRefusing);
}

// One that refuses has most likely left, and its farewell lies with a rank further on.
Task<> Watch::close_ranks() {
  for (int distance = 1; distance < topology_.size(); ++distance) {
    successor_ = (topology_.rank + distance) % topology_.size();
    if (!acquainted_.contains(successor_) && !gone_.contains(successor_)) {
      const std::string problem = co_await dial(successor_);
      if (!problem.empty()) continue;
    }
    co_await until([this] { return gone_.contains(successor_); });
  }
  successor_ = -1;
}

Task<std::string> Watch::dial(int peer) {
  ++open_lines_;
  Switchboard::Call call = co_await switchboard_.dial({peer, Line::kWatchTag});
  --open_lines_;
  if (call.socket) converse_with(peer, std::move(call.socket));
  co_return call.problem;
}

void Watch::converse_with(int peer, Socket socket) {
  acquainted_.insert(peer);
  ++open_lines_;
  reactor_.spawn(converse(peer, std::move(socket)));
}

Task<> Watch::converse(int peer, Socket socket) {
  std::optional<Conversation> conversation(std::in_place, reactor_, std::move(socket));
  Silence silence(timeout_);
  Clock::time_point next_beat = after(silence.beat());
  std::uint64_t noted = 0;
  for (std::size_t told = 0; !conversation->has_ended() && !silence.is_too_long();) {
    for (const std::string& note : gossip_.news_since(noted)) conversation->say(kNoteRemark + note);
    while (told < farewells_.size())
      conversation->say(kFarewellRemark + farewells_[told++].encode());
    if (is_leaving_) conversation->end();
    co_await until([&, was_leaving = is_leaving_] {
      return conversation->has_message_or_ended() || told < farewells_.size() ||
             noted < gossip_.last_stamp() || is_leaving_ != was_leaving ||
             reactor_.is_past(next_beat);
    });
    while (const std::optional<std::string> remark = conversation->take_message()) {
      silence.end();
      hear(*remark);
    }
    if (Clock::now() < next_beat) continue;
    conversation->say("");
    next_beat = after(silence.beat());
    silence.count_beat();
  }
  conversation.reset();
  --open_lines_;
  std::string reason = silence.is_too_long() ? silence_reason(topology_, peer, timeout_)
                                             : death_reason(topology_, peer);
  co_await miss(peer, std::move(reason), kTimeAfterHangingUp);
}

void Watch::hear(std::string_view remark) {
  if (remark.starts_with(kFarewellRemark)) learn(Farewell::decode(remark.substr(1)));
  if (remark.starts_with(kNoteRemark)) gossip_.hear(remark.substr(1));
}

Task<> Watch::miss(int peer, std::string reason, Seconds patience) {
  co_await reactor_.pause(patience);
  if (!is_leaving_) learn({peer, true, std::move(reason)});
}

void Watch::note_fault(const Error& error) {
  learn({topology_.rank, false, topology_.describe(topology_.rank) + " failed: " + error.what()});
}

void Watch::learn(Farewell farewell) {
  // After the first failure, the rest are only its echoes.
  if (failure_ || !gone_.insert(farewell.rank).second) return;
  {
    const std::scoped_lock lock(mutex_);
    if (!farewell.reason.empty()) failure_ = farewell;
    farewells_.push_back(std::move(farewell));
    has_news_ = true;
  }
  doorbell_.ring();
}

std::optional<Farewell> Watch::failure() const {
  if (!has_news_) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  return failure_;
}

std::optional<Farewell> Watch::find_absentee(const ChannelKey& team, std::uint64_t round) const {
  if (!has_news_) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  for (const Farewell& farewell : farewells_) {
    if (farewell.reason.empty() && index_of(team.members, farewell.rank) >= 0 &&
        farewell.attendance.rounds_in(team) < round) {
      return farewell;
    }
  }
  return std::nullopt;
}

void Watch::leave(Farewell farewell) {
  std::promise<void> heard;
  const std::future<void> done = heard.get_future();
  reactor_.spawn(depart(std::move(farewell), std::move(heard)));
  done.wait_for(kTimeToSayFarewell);
}

Task<> Watch::depart(Farewell farewell, std::promise<void> heard) {
  learn(std::move(farewell));
  is_leaving_ = true;
  // A successor that was leaving too may not have passed it on, so the next one is told as well.
  co_await until([this] { return open_lines_ == 0 && !gone_.contains(successor_); });
  heard.set_value();
}

}  // namespace roundel

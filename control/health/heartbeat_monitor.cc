#include "control/health/heartbeat_monitor.h"

#include <fmt/core.h>
#include "base/errors.h"
#include "base/net/message_socket.h"
#include "control/health/heartbeat.h"

namespace roundel {
namespace {

/// The higher rank of two calls only if the lower has not, which saves a connection.
constexpr Seconds kTimeToBeCalled{1};
/// How long an exit notice may take to come by way of other ranks.
constexpr Seconds kTimeAfterHangingUp{0.2};
constexpr Seconds kTimeAfterRefusing{2};
constexpr Seconds kTimeToSpreadExit{1};

/// The first byte of a remark. A heartbeat has none.
constexpr char kExitRemark = 'f';
constexpr char kNoteRemark = 'n';

/// Spawning it has the reactor look at every task's condition again.
Task<> nudge() { co_return; }

}  // namespace

Failure unreachable(const Topology& topology, int peer, std::string_view problem) {
  return topology.failure_of(peer, Failure::Kind::unreachable,
                             fmt::format("from {} ({})", topology.self().hostname, problem));
}

HeartbeatMonitor::HeartbeatMonitor(const Topology& topology, Connector& connector, Reactor& reactor,
                                   Doorbell& doorbell, Seconds timeout)
    : topology_(topology),
      connector_(connector),
      reactor_(reactor),
      doorbell_(doorbell),
      timeout_(timeout),
      gossip_(topology.rank, topology.size(), [this] { reactor_.spawn(nudge()); }) {}

void HeartbeatMonitor::follow(int peer) {
  if (followed_.insert(peer).second) reactor_.spawn(call(peer));
}

Task<> HeartbeatMonitor::call(int peer) {
  const auto is_needless = [&] {
    return acquainted_.contains(peer) || gone_.contains(peer) || is_leaving_;
  };
  const Clock::time_point turn = after(peer < topology_.rank ? kTimeToBeCalled : Seconds(0));
  co_await until([&] { return is_needless() || reactor_.is_past(turn); });
  if (is_needless()) co_return;
  const std::string problem = co_await dial(peer);
  if (problem.empty()) co_return;
  co_await miss(unreachable(topology_, peer, problem), kTimeAfterRefusing);
}

// One that refuses has most likely left, and its exit notice lies with a rank further on.
Task<> HeartbeatMonitor::close_ranks() {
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

Task<std::string> HeartbeatMonitor::dial(int peer) {
  ++open_lines_;
  Connector::Call call = co_await connector_.dial({peer, ConnectionId::kHeartbeatTag});
  --open_lines_;
  if (call.socket) converse_with(peer, std::move(call.socket));
  co_return call.problem;
}

void HeartbeatMonitor::converse_with(int peer, Socket socket) {
  acquainted_.insert(peer);
  ++open_lines_;
  reactor_.spawn(converse(peer, std::move(socket)));
}

Task<> HeartbeatMonitor::converse(int peer, Socket socket) {
  std::optional<MessageSocket> conversation(std::in_place, reactor_, std::move(socket));
  Silence silence(timeout_);
  Clock::time_point next_beat = after(silence.beat());
  std::uint64_t noted = 0;
  for (std::size_t told = 0; !conversation->has_ended() && !silence.is_too_long();) {
    for (const std::string& note : gossip_.news_since(noted)) conversation->say(kNoteRemark + note);
    while (told < notices_.size()) conversation->say(kExitRemark + notices_[told++].encode());
    if (is_leaving_) conversation->end();
    co_await until([&, was_leaving = is_leaving_] {
      return conversation->has_message_or_ended() || told < notices_.size() ||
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
  Failure failure = topology_.failure_of(peer, Failure::Kind::died);
  if (silence.is_too_long()) {
    failure.kind = Failure::Kind::frozen;
    failure.detail = fmt::format(
        "sent rank {} no heartbeat for {} s (ROUNDEL_PEER_TIMEOUT): it is frozen, its host is "
        "down, or the network between them is cut",
        topology_.rank, timeout_.count());
  }
  co_await miss(std::move(failure), kTimeAfterHangingUp);
}

void HeartbeatMonitor::hear(std::string_view remark) {
  if (remark.starts_with(kExitRemark)) {
    ExitNotice notice = ExitNotice::decode(remark.substr(1));
    if (notice.rank < 0 || notice.rank >= topology_.size()) {
      fail(ErrorCode::system, "a peer reports the exit of a rank that does not exist");
    }
    learn(std::move(notice));
  }
  if (remark.starts_with(kNoteRemark)) gossip_.hear(remark.substr(1));
}

Task<> HeartbeatMonitor::miss(Failure failure, Seconds deadline) {
  co_await reactor_.pause(deadline);
  if (!is_leaving_) learn({failure.rank, failure});
}

void HeartbeatMonitor::note_fault(const Error& error) {
  learn(
      {topology_.rank, topology_.failure_of(topology_.rank, Failure::Kind::failed, error.what())});
}

void HeartbeatMonitor::learn(ExitNotice notice) {
  // After the first failure, the rest are only its echoes.
  if (failure_ || !gone_.insert(notice.rank).second) return;
  {
    const std::scoped_lock lock(mutex_);
    if (!notice.is_clean()) failure_ = notice;
    notices_.push_back(std::move(notice));
    has_news_ = true;
  }
  doorbell_.ring();
}

std::optional<ExitNotice> HeartbeatMonitor::failure() const {
  if (!has_news_) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  return failure_;
}

std::optional<ExitNotice> HeartbeatMonitor::find_absentee(const ChannelKey& controller,
                                                          std::uint64_t round) const {
  if (!has_news_) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  for (const ExitNotice& notice : notices_) {
    if (notice.is_clean() && index_of(controller.members, notice.rank) >= 0 &&
        notice.rounds.rounds_in(controller) < round) {
      return notice;
    }
  }
  return std::nullopt;
}

void HeartbeatMonitor::leave(ExitNotice notice) {
  std::promise<void> heard;
  const std::future<void> done = heard.get_future();
  reactor_.spawn(depart(std::move(notice), std::move(heard)));
  done.wait_for(kTimeToSpreadExit);
}

Task<> HeartbeatMonitor::depart(ExitNotice notice, std::promise<void> heard) {
  learn(std::move(notice));
  is_leaving_ = true;
  // A successor that was leaving too may not have passed it on, so the next one is told as well.
  co_await until([this] { return open_lines_ == 0 && !gone_.contains(successor_); });
  heard.set_value();
}

}  // namespace roundel

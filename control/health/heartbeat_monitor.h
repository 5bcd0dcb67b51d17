#pragma once

#include <atomic>
#include <future>
#include <mutex>
#include <set>

#include "control/connect/connector.h"
#include "control/health/exit_notice.h"
#include "control/health/gossip.h"
#include "control/topology/doorbell.h"

namespace roundel {

/// `problem` says what became of the calls.
Failure unreachable(const Topology& topology, int peer, std::string_view problem);

/// Learns which ranks are gone and why, over connections of its own that carry no data.
///
/// A rank follows a few others from the start, and also each one that it comes to wait for. It
/// exchanges heartbeats with those, and passes every exit notice and note on to them. So news
/// reaches all whom it concerns, in the order of cause and effect, and no rank is a hub.
class HeartbeatMonitor {
 public:
  HeartbeatMonitor(const Topology& topology, Connector& connector, Reactor& reactor,
                   Doorbell& doorbell, Seconds timeout);

  StatusStore& status_store() { return gossip_; }

  /// For the reactor's thread.
  void converse_with(int peer, Socket socket);
  /// Stays connected to the next rank that is still there, so that exits never split the job.
  Task<> close_ranks();
  void note_fault(const Error& error);

  /// For the thread that holds the engine.
  void follow(int peer);
  /// The first failure in the job.
  std::optional<ExitNotice> failure() const;
  /// The first member of a team that left before it had completed that round.
  std::optional<ExitNotice> find_absentee(const ChannelKey& controller, std::uint64_t round) const;
  /// Returns once the others have heard, or have had time to.
  void leave(ExitNotice notice);

 private:
  /// Returns why it got no connection, or nothing.
  Task<std::string> dial(int peer);
  Task<> call(int peer);
  Task<> converse(int peer, Socket socket);
  /// Declares the peer dead, unless its exit notice turns up by another way.
  Task<> miss(Failure failure, Seconds deadline);
  Task<> depart(ExitNotice notice, std::promise<void> heard);
  void hear(std::string_view remark);
  void learn(ExitNotice notice);

  const Topology& topology_;
  Connector& connector_;
  Reactor& reactor_;
  Doorbell& doorbell_;
  Seconds timeout_;
  std::set<int> followed_;
  Gossip gossip_;

  /// The reactor's thread writes these, under the mutex.
  mutable std::mutex mutex_;
  std::vector<ExitNotice> notices_;
  std::optional<ExitNotice> failure_;
  std::atomic<bool> has_news_ = false;

  /// And these are its own.
  std::set<int> gone_;
  std::set<int> acquainted_;
  int successor_ = -1;
  int open_lines_ = 0;
  bool is_leaving_ = false;
};

}  // namespace roundel

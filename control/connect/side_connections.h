#pragma once

#include <mutex>
#include <utility>
#include <vector>

#include "control/connect/connector.h"

namespace roundel {

/// Extra connections between two ranks, separate from data and heartbeats, so that their traffic
/// (the timeline) blocks neither. Thread-safe.
class SideConnections {
 public:
  SideConnections(Connector& connector, Reactor& reactor)
      : connector_(connector), reactor_(reactor) {}

  /// If the dial succeeds, both ranks can `take` their end of the connection.
  void dial(int peer) { reactor_.spawn(dial_and_deliver(peer)); }

  void deliver(Socket socket) {
    const std::scoped_lock lock(mutex_);
    sockets_.push_back(std::move(socket));
  }

  std::vector<Socket> take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(sockets_, {});
  }

 private:
  Task<> dial_and_deliver(int peer) {
    Connector::DialResult result = co_await connector_.dial({peer, ConnectionId::kSideTag});
    if (result.socket) deliver(std::move(result.socket));
  }

  Connector& connector_;
  Reactor& reactor_;
  std::mutex mutex_;
  std::vector<Socket> sockets_;
};

}  // namespace roundel

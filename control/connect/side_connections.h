#pragma once

#include <future>
#include <mutex>
#include <utility>
#include <vector>

#include "control/connect/connector.h"

namespace roundel {

/// Extra connections between two ranks, separate from data and heartbeats, so that the
/// diagnostics' traffic blocks neither. Thread-safe.
class SideConnections {
 public:
  SideConnections(Connector& connector, Reactor& reactor)
      : connector_(connector), reactor_(reactor) {}

  /// The socket is empty if the dial fails. Otherwise the peer can `take` the other end.
  std::future<Socket> dial(int peer) {
    std::promise<Socket> promise;
    std::future<Socket> dialed = promise.get_future();
    reactor_.spawn(run_dial(peer, std::move(promise)));
    return dialed;
  }

  void deliver(Socket socket) {
    const std::scoped_lock lock(mutex_);
    sockets_.push_back(std::move(socket));
  }

  std::vector<Socket> take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(sockets_, {});
  }

 private:
  Task<> run_dial(int peer, std::promise<Socket> promise) {
    Connector::DialResult result = co_await connector_.dial({peer, ConnectionId::kSideTag});
    promise.set_value(std::move(result.socket));
  }

  Connector& connector_;
  Reactor& reactor_;
  std::mutex mutex_;
  std::vector<Socket> sockets_;
};

}  // namespace roundel

#pragma once

#include <mutex>
#include <utility>
#include <vector>

#include "control/connect/connector.h"

namespace roundel {

/// Connections between two ranks that neither the engine nor the watch uses, so that whatever goes
/// over them holds up nothing else. Any thread may use it.
class SideConnections {
 public:
  SideConnections(Connector& connector, Reactor& reactor)
      : connector_(connector), reactor_(reactor) {}

  /// If the call gets through, both ranks can `take` their end of it.
  void dial(int peer) { reactor_.spawn(call(peer)); }

  void deliver(Socket socket) {
    const std::scoped_lock lock(mutex_);
    arrivals_.push_back(std::move(socket));
  }

  std::vector<Socket> take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(arrivals_, {});
  }

 private:
  Task<> call(int peer) {
    Connector::Call call = co_await connector_.dial({peer, ConnectionId::kSideTag});
    if (call.socket) deliver(std::move(call.socket));
  }

  Connector& connector_;
  Reactor& reactor_;
  std::mutex mutex_;
  std::vector<Socket> arrivals_;
};

}  // namespace roundel

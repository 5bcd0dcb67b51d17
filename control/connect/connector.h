#pragma once

#include <functional>

#include "control/connect/acceptor.h"
#include "control/connect/directory.h"

namespace roundel {

/// One of the connections between this rank and another.
struct ConnectionId {
  /// All other tags belong to streams.
  static constexpr int kHeartbeatTag = -1;
  static constexpr int kSideTag = -2;

  int peer = 0;
  int tag = 0;
  int stripe = 0;

  auto operator<=>(const ConnectionId&) const = default;
};

/// Makes and takes this rank's TCP connections to the others, on the reactor's thread.
class Connector {
 public:
  /// Either a socket, or why there is none.
  struct Call {
    Socket socket;
    std::string problem;
  };
  using Handler = std::function<void(ConnectionId, Socket)>;

  /// `handler` gets each connection that a member makes.
  Connector(const Topology& topology, Directory& directory, Reactor& reactor, Handler handler);

  void serve(const Socket& listener) { acceptor_.serve(listener); }
  /// Gives each route a head start over the next, and takes the first that leads to the peer.
  Task<Call> dial(ConnectionId line);

 private:
  std::string name_of(int rank) const;

  const Topology& topology_;
  Directory& directory_;
  Reactor& reactor_;
  Acceptor acceptor_;
};

}  // namespace roundel

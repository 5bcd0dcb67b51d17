#pragma once

#include <functional>
#include <set>
#include <string>

#include "transports/tcp/directory.h"
#include "transports/tcp/reactor.h"

namespace roundel {

/// One of the connections between this rank and another.
struct Line {
  /// All other tags belong to streams.
  static constexpr int kWatchTag = -1;
  static constexpr int kSideTag = -2;

  int peer = 0;
  int tag = 0;
  int stripe = 0;

  auto operator<=>(const Line&) const = default;
};

/// Makes and takes this rank's TCP connections, on the reactor's thread.
///
/// The listener speaks first and says who it is. So a caller finds out which addresses really lead
/// to its peer, and shows the job's secret to nobody else.
class Switchboard {
 public:
  /// Either a socket, or why there is none.
  struct Call {
    Socket socket;
    std::string problem;
  };
  using Handler = std::function<void(Line, Socket)>;

  Switchboard(const Topology& topology, Directory& directory, Reactor& reactor)
      : topology_(topology), directory_(directory), reactor_(reactor) {}

  /// Passes each member's connection to `handler`, and drops all others.
  Task<> answer(Socket listener, Handler handler);
  Task<Call> dial(Line line);

 private:
  struct Attempt;

  std::string banner_of(int rank) const;
  Task<> admit(Socket socket, const Handler& handler);
  Task<> attempt(Attempt& attempt, int peer);
  /// Gives the routes a start one after the other, and takes the first that leads to the peer.
  Task<Call> find_route(int peer);

  const Topology& topology_;
  Directory& directory_;
  Reactor& reactor_;
  /// The serial numbers of callers that have not shown the secret yet.
  std::set<std::uint64_t> unproven_;
  std::uint64_t callers_ = 0;
};

}  // namespace roundel

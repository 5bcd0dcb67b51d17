#pragma once

#include <functional>
#include <set>

#include "base/net/reactor.h"
#include "control/connect/handshake.h"

namespace roundel {

/// Takes the connections of callers that prove the key, and drops all others. It runs on the
/// reactor, which must stop before it is destroyed.
class Acceptor {
 public:
  using Handler = std::function<void(Connection)>;

  /// `members` is how many may call at the same moment.
  Acceptor(Reactor& reactor, std::string name, Key key, int members, Handler handler);

  /// The socket, local or TCP, must last as long as the reactor runs.
  void serve(const Socket& listener) { reactor_.spawn(accept_all(listener)); }
  bool has_refused_a_caller() const { return has_refused_; }

 private:
  Task<> accept_all(const Socket& listener);
  Task<> shake_hands(Socket socket);

  Reactor& reactor_;
  std::string name_;
  Key key_;
  std::size_t most_unproven_;
  Handler handler_;
  /// The serial numbers of callers that have not proved the key yet.
  std::set<std::uint64_t> unproven_;
  std::uint64_t callers_ = 0;
  bool has_refused_ = false;
};

}  // namespace roundel

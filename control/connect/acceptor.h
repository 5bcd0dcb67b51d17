#pragma once

#include <functional>
#include <set>

#include "base/net/reactor.h"
#include "control/connect/handshake.h"

namespace roundel {

/// Accepts connections from clients that authenticate with the key, and drops all others. It runs
/// on the reactor, which must be stopped before the acceptor is destroyed.
class Acceptor {
 public:
  using Handler = std::function<void(Connection)>;

  /// `members` is the number of ranks that may connect at the same time.
  Acceptor(Reactor& reactor, std::string name, Key key, int members, Handler handler);

  /// The listener, Unix or TCP, must stay open as long as the reactor runs.
  void serve(const Socket& listener) { reactor_.spawn(accept_all(listener)); }
  bool has_rejected_client() const { return has_rejected_; }

 private:
  Task<> accept_all(const Socket& listener);
  Task<> run_handshake(Socket socket);

  Reactor& reactor_;
  std::string name_;
  Key key_;
  std::size_t max_pending_;
  Handler handler_;
  /// The serial numbers of the clients that have not authenticated yet.
  std::set<std::uint64_t> pending_;
  std::uint64_t next_serial_ = 0;
  bool has_rejected_ = false;
};

}  // namespace roundel

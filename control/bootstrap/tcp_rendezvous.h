#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/net/socket.h"
#include "control/bootstrap/star_bootstrap.h"

namespace roundel {

/// The address at which rank 0 listens. Only one of the host names or addresses needs to reach it.
struct RendezvousAddress {
  /// Takes tcp://HOST[,HOST...]:PORT, with IPv6 addresses in brackets.
  static RendezvousAddress parse(std::string_view text);

  std::string text() const;
  /// Checks the text only, without resolving names. A host's own name may resolve to loopback on
  /// that host, and still be reachable from others.
  bool is_loopback() const;

  std::vector<std::string> hosts;
  int port = 0;
};

/// The bootstrap for a job on several hosts without MPI.
class TcpRendezvous final : public StarBootstrap {
 public:
  /// Ranks other than 0 call `key` only after rank 0 has answered. `iface` is ROUNDEL_IFACE.
  TcpRendezvous(const RendezvousAddress& rendezvous, const std::function<Key()>& key,
                RankAndSize rank_and_size, std::string_view iface, const Deadline& deadline);

 private:
  void host(const RendezvousAddress& rendezvous, const Key& key, std::string_view iface);
  void listen(Acceptor& acceptor, const IpAddress& address, const RendezvousAddress& rendezvous);
  /// Dials all addresses concurrently until one accepts this rank. On failure, the error gives the
  /// result for each address.
  Connection dial(const RendezvousAddress& rendezvous, const std::function<Key()>& key) const;

  /// Kept open throughout start-up, so that no rank's transport can take their port.
  std::map<IpAddress, Socket> listeners_;
};

}  // namespace roundel

#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include <map>
#include "base/net/socket.h"
#include "control/bootstrap/star.h"

namespace roundel {

/// Where rank 0 listens. It is enough that one of the names or addresses leads there.
struct RendezvousAddress {
  /// Takes tcp://HOST[,HOST...]:PORT, with IPv6 addresses in brackets.
  static RendezvousAddress parse(std::string_view text);

  std::string text() const;
  /// Goes by the spelling. What a host's own name resolves to there says nothing about its peers.
  bool is_loopback() const;

  std::vector<std::string> hosts;
  int port = 0;
};

/// The bootstrap of a launch on several hosts without MPI.
class TcpRendezvous final : public Star {
 public:
  /// A member calls `key` only once rank 0 has answered. `iface` is ROUNDEL_IFACE.
  TcpRendezvous(const RendezvousAddress& place, const std::function<Key()>& key, RankAndSize seat,
                std::string_view iface, const Deadline& deadline);

 private:
  void host(const RendezvousAddress& place, const Key& key, std::string_view iface);
  void listen(Acceptor& acceptor, const IpAddress& address, const RendezvousAddress& place);
  /// Tries all of the place's addresses at once, until one lets this rank in. Its error says what
  /// became of each.
  Connection dial(const RendezvousAddress& place, const std::function<Key()>& key) const;

  /// They stay open through start-up, so that no rank's transport can take their port.
  std::map<IpAddress, Socket> listeners_;
};

}  // namespace roundel

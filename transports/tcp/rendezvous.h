#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "transports/meeting/star.h"
#include "transports/tcp/socket.h"

namespace roundel {

/// Where rank 0 listens. It is enough that one of the names or addresses leads there.
struct MeetingPlace {
  /// Takes tcp://HOST[,HOST...]:PORT, with IPv6 addresses in brackets.
  static MeetingPlace parse(std::string_view text);

  std::string text() const;
  /// Goes by the spelling. What a host's own name resolves to there says nothing about its peers.
  bool is_loopback() const;

  std::vector<std::string> hosts;
  int port = 0;
};

/// The bootstrap of a launch on several hosts without MPI.
class TcpRendezvous final : public Star {
 public:
  /// A member calls `secret` only once rank 0 has answered.
  TcpRendezvous(const MeetingPlace& place, const std::function<std::string()>& secret, Seat seat,
                const Patience& patience);

 private:
  /// It stays open through start-up, so that no rank's transport can take its port.
  Socket listener_;
};

}  // namespace roundel

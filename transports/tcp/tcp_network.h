#pragma once

#include "transports/bootstrap.h"
#include "transports/liveness/watch.h"
#include "transports/tcp/side_lines.h"
#include "transports/tcp/tcp_fabric.h"

namespace roundel {

/// A rank's presence on the IP network: one port, for the watch, the fabric and the side lines.
class TcpNetwork {
 public:
  /// Returns once the ranks have reached each other, or throws on all of them. `verdicts` gets, for
  /// each rank, what became of its interfaces.
  TcpNetwork(Bootstrap& bootstrap, const Topology& topology, const Settings& settings,
             Doorbell& doorbell, const Patience& patience,
             std::vector<std::vector<std::string>>& verdicts);
  TcpNetwork(const TcpNetwork&) = delete;
  TcpNetwork& operator=(const TcpNetwork&) = delete;
  ~TcpNetwork() = default;

  Watch& watch() { return watch_; }
  Fabric& fabric() { return fabric_; }
  SideLines& side_lines() { return side_lines_; }

 private:
  struct Opening {
    Socket listener;
    Directory directory;
  };

  static Opening open_port(Bootstrap& bootstrap, const Topology& topology, const Settings& settings,
                           std::vector<std::string>& verdicts);
  /// Calls the ranks 1, 2, 4 and so on places ahead.
  Task<> greet_neighbours(std::promise<std::string> findings);
  Task<> greet(int peer, std::vector<std::string>& problems, int& pending);

  const Topology& topology_;
  std::vector<std::string> own_verdicts_;
  Opening opening_;
  Reactor reactor_;
  Switchboard switchboard_;
  Watch watch_;
  TcpFabric fabric_;
  SideLines side_lines_{switchboard_, reactor_};
  /// Last, since the reactor's tasks use all of the above.
  std::unique_ptr<Reactor, void (*)(Reactor*)> stopper_{&reactor_, [](Reactor* r) { r->stop(); }};
};

}  // namespace roundel

#pragma once

#include "control/bootstrap/bootstrap.h"
#include "control/connect/data_connections.h"
#include "control/connect/side_connections.h"
#include "control/health/heartbeat_monitor.h"

namespace roundel {

/// A rank's presence on the IP network: one port, for heartbeats, the fabric and the side lines.
class TcpNetwork {
 public:
  /// Returns once the ranks have reached each other, or throws on all of them.
  TcpNetwork(Bootstrap& bootstrap, const Topology& topology, const Settings& settings,
             Doorbell& doorbell, const Deadline& deadline);
  TcpNetwork(const TcpNetwork&) = delete;
  TcpNetwork& operator=(const TcpNetwork&) = delete;
  ~TcpNetwork() = default;

  /// For each rank, what became of its interfaces.
  const std::vector<std::vector<std::string>>& verdicts() const { return verdicts_; }
  /// See `Bootstrap::needs_heartbeats`.
  bool has_heartbeats() const { return has_heartbeats_; }
  HeartbeatMonitor& heartbeats() { return heartbeats_; }
  DataConnections& data_connections() { return data_connections_; }
  SideConnections& side_connections() { return side_connections_; }

 private:
  struct Opening {
    std::vector<Socket> listeners;
    Directory directory;
  };

  static Opening open_port(Bootstrap& bootstrap, const Topology& topology, const Settings& settings,
                           std::vector<std::string>& verdicts);
  void route(ConnectionId line, Socket socket);
  /// Calls the ranks 1, 2, 4 and so on places ahead.
  Task<> greet_neighbours(std::promise<std::string> findings);
  Task<> greet(int peer, std::vector<std::string>& problems, int& pending);

  const Topology& topology_;
  bool has_heartbeats_;
  std::vector<std::vector<std::string>> verdicts_;
  std::vector<std::string> own_verdicts_;
  Opening opening_;
  Reactor reactor_;
  Connector connector_;
  HeartbeatMonitor heartbeats_;
  DataConnections data_connections_;
  SideConnections side_connections_{connector_, reactor_};
  /// Last, since the reactor's tasks use all of the above.
  std::unique_ptr<Reactor, void (*)(Reactor*)> stopper_{&reactor_, [](Reactor* r) { r->stop(); }};
};

}  // namespace roundel

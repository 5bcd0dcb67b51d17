#pragma once

#include <map>
#include <mutex>
#include <set>

#include "transports/fabric.h"
#include "transports/shm/doorbell.h"
#include "transports/tcp/connector.h"

namespace roundel {

/// Each stream is a connection of its own, which the lower rank makes when it opens the stream. So
/// there is no framing and no copy, and the kernel keeps streams out of each other's way.
class TcpFabric final : public Fabric {
 public:
  /// A stream is spread over `stripes` connections.
  TcpFabric(const Topology& topology, Connector& connector, Reactor& reactor, Doorbell& doorbell,
            int stripes)
      : topology_(topology),
        connector_(connector),
        reactor_(reactor),
        doorbell_(doorbell),
        stripes_(stripes) {}

  std::unique_ptr<Stream> open(int peer, int tag) override;
  bool prepare_to_sleep(std::vector<pollfd>& watched) override;

  /// For the reactor's thread: keeps a connection until its stream asks for it.
  void deliver(Line line, Connector::Call call);

 private:
  class SocketStream;

  Task<> dial(Line line);
  std::optional<Connector::Call> collect(Line line);

  const Topology& topology_;
  Connector& connector_;
  Reactor& reactor_;
  Doorbell& doorbell_;
  int stripes_;
  std::set<SocketStream*> streams_;
  std::mutex mutex_;
  std::map<Line, Connector::Call> delivered_;
};

}  // namespace roundel

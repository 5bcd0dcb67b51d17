#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "base/settings.h"
#include "transports/bootstrap.h"
#include "transports/channel.h"
#include "transports/messenger.h"
#include "transports/shm/machine.h"
#include "transports/topology.h"

namespace roundel {

/// This rank's connection to the job: picks the medium of each channel, and watches the peers.
class Transport {
 public:
  Transport(Bootstrap& bootstrap, const Settings& settings, const Patience& patience);

  const Topology& topology() const { return topology_; }
  bool uses_mpi() const { return uses_mpi_; }
  Doorbell& doorbell() const { return doorbell_; }

  std::unique_ptr<Channel> open(const ChannelKey& key);
  /// "shm" or "mpi".
  std::string_view medium(const ChannelKey& key) const {
    return shares_memory(key) ? "shm" : "mpi";
  }
  /// Whether messages can arrive without ringing the doorbell.
  bool needs_polling() const { return messenger_.has_value(); }

  /// Throws `peer_lost` if a rank has died or failed. One that left cleanly is noticed only by the
  /// channels that need it.
  void check_peers();
  /// Tells the others that this rank takes no more steps: cleanly, or because of an error.
  void leave(const std::optional<Error>& cause);

 private:
  bool shares_memory(const ChannelKey& key) const;

  TransportChoice choice_;
  bool uses_mpi_;
  Topology topology_;
  Machine machine_;
  Doorbell& doorbell_;
  std::optional<Messenger> messenger_;
};

}  // namespace roundel

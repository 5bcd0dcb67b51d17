#pragma once

#include <map>
#include <memory>
#include <vector>

#include "collectives/hierarchical/host_map.h"
#include "collectives/hierarchical/leaders.h"
#include "collectives/selector.h"
#include "transports/local_buffer.h"
#include "transports/transport.h"

namespace roundel {

/// Ranks that run collectives together, and the ways in which they reach each other. Connections
/// are made when an algorithm first asks for them.
class Communicator {
 public:
  Communicator(Transport& transport, const Selector& selector, const Settings& settings,
               ChannelKey key);

  const ChannelKey& key() const { return key_; }
  const Selector& selector() const { return selector_; }
  const HostMap& hosts() const { return hosts_; }
  /// This rank's index among the members.
  int rank() const { return control_channel_->rank(); }
  int size() const { return control_channel_->size(); }
  bool spans_hosts() const { return tiered_ != nullptr; }

  /// For short messages among all members.
  ControlChannel& control_channel() const { return *control_channel_; }
  Leaders& leaders() { return leaders_; }
  /// Among the members on this host.
  Channel& local() const { return *local_; }
  /// Among all members, with no regard for hosts.
  Channel& flat();
  Stream& stream(int member, Flow flow);
  /// Whether nothing that was written to a stream needs this rank any more.
  bool is_flushed() const;

  /// How much a rank passes between hosts at a time.
  std::int64_t chunk_bytes() const { return chunk_bytes_; }
  /// Working memory for the current collective, which the next one reuses.
  std::byte* borrow(std::int64_t bytes);
  void return_all() { borrowed_ = 0; }

 private:
  Transport& transport_;
  const Selector& selector_;
  ChannelKey key_;
  HostMap hosts_;
  Leaders leaders_{*this};
  std::int64_t chunk_bytes_;
  std::vector<LocalBuffer> buffers_;
  std::size_t borrowed_ = 0;
  std::map<std::pair<int, Flow>, std::unique_ptr<Stream>> streams_;
  std::unique_ptr<Channel> local_;
  std::unique_ptr<Channel> flat_;
  std::unique_ptr<ControlChannel> tiered_;
  ControlChannel* control_channel_;
};

}  // namespace roundel

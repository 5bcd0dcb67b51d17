#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "transports/channel.h"
#include "transports/link.h"
#include "transports/topology.h"

namespace roundel {

/// Builds channels on a link, and keeps track of the ranks that have left it.
class Messenger {
 public:
  Messenger(const Topology& topology, std::unique_ptr<Link> link)
      : topology_(topology), link_(std::move(link)) {}

  std::unique_ptr<Channel> open(const ChannelKey& key);
  /// Takes in farewells. Throws if a rank has failed.
  void check_peers();
  void leave(std::string_view reason);

 private:
  class MessageChannel;

  /// A farewell may overtake data, so it says exactly how far each channel had come.
  using Progress = std::map<ChannelKey, std::uint64_t>;

  struct Farewell {
    /// How many ranks it had seen leave. The one that set the others off has seen the fewest.
    std::size_t predecessors = 0;
    Progress progress;
  };

  const Topology& topology_;
  std::unique_ptr<Link> link_;
  Progress completed_steps_;
  std::map<int, Farewell> farewells_;
};

}  // namespace roundel

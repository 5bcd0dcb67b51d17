#pragma once

#include <set>
#include <string>
#include <vector>

#include "control/topology/interfaces.h"
#include "control/topology/topology.h"

namespace roundel {

/// Where a rank listens.
struct Listing {
  std::string encode() const;
  static Listing decode(std::string_view bytes);

  int port = 0;
  /// The best first. Empty if the whole job is on one machine.
  std::vector<Interface> interfaces;
};

/// Every rank's listing, and what calls have shown of their addresses.
class Directory {
 public:
  /// What this rank found out about one of another's interfaces.
  struct Finding {
    int owner;
    std::string verdict;
    auto operator<=>(const Finding&) const = default;
  };

  /// `own` holds all of this machine's interfaces, chosen or not.
  Directory(const Topology& topology, std::vector<Listing> listings, std::vector<Interface> own)
      : topology_(topology), listings_(std::move(listings)), own_(std::move(own)) {}

  int port_of(int peer) const { return listings_[peer].port; }
  /// The speed of the slowest rank's best interface, or 0.
  int megabits() const;
  /// In the order in which to try them.
  std::vector<Interface> routes_to(int peer);
  /// `problem` is empty if the peer answered there.
  void record(int peer, const Interface& route, std::string_view problem);
  const std::set<Finding>& findings() const { return findings_; }

 private:
  const Topology& topology_;
  std::vector<Listing> listings_;
  std::vector<Interface> own_;
  /// By machine. They are tried last from then on.
  std::set<std::pair<int, IpAddress>> disappointments_;
  std::set<Finding> findings_;
};

}  // namespace roundel

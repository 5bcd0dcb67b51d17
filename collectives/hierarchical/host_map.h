// Which of a communicator's members are on which host.
//
// Hosts are numbered in the order of their first members. When data crosses hosts for one member, a
// single member on each other host handles it: that member's *relay* there. The members that a
// relay serves are its *clients*.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "transports/channel.h"

namespace roundel {

class HostMap {
 public:
  /// `members`, `by_host` and `rank` are all given as global ranks.
  HostMap(std::span<const int> members, std::vector<std::vector<int>> by_host, int rank)
      : members_(std::move(by_host)), locations_(members.size()), self_(index_of(members, rank)) {
    for (int host = 0; host < count(); ++host) {
      for (int local_rank = 0; int& member : members_[host]) {
        member = index_of(members, member);
        locations_[member] = {host, local_rank++};
      }
      fewest_ = std::min(fewest_, static_cast<int>(on(host).size()));
      most_ = std::max(most_, static_cast<int>(on(host).size()));
    }
  }

  int count() const { return static_cast<int>(members_.size()); }
  std::span<const int> on(int host) const { return members_[host]; }
  int host_of(int member) const { return locations_[member].host; }
  /// A member's index among the members on its host.
  int local_rank_of(int member) const { return locations_[member].local_rank; }
  /// The number of members on the smallest host, and on the largest.
  int fewest() const { return fewest_; }
  int most() const { return most_; }
  int members() const { return static_cast<int>(locations_.size()); }

  int self() const { return self_; }
  int host() const { return host_of(self_); }
  int local_rank() const { return local_rank_of(self_); }
  /// The members on this rank's host.
  std::span<const int> here() const { return on(host()); }

  /// The relay for `member` on a host. On its own host, a member is its own relay.
  int relay(int host, int member) const {
    return on(host)[local_rank_of(member) % on(host).size()];
  }
  /// The clients of each member on this host, by local rank.
  std::vector<std::vector<int>> clients() const {
    std::vector<std::vector<int>> by_local_rank(here().size());
    for (int member = 0; member < members(); ++member) {
      by_local_rank[local_rank_of(relay(host(), member))].push_back(member);
    }
    return by_local_rank;
  }
  /// An upper bound on the number of clients of any relay.
  int max_clients() const {
    int total = 0;
    for (const auto& host : members_)
      total += (static_cast<int>(host.size()) + fewest_ - 1) / fewest_;
    return total;
  }

  /// The other hosts, starting with the next one, so that not all send to the same host first.
  std::vector<int> others() const {
    std::vector<int> hosts;
    for (int distance = 1; distance < count(); ++distance)
      hosts.push_back((host() + distance) % count());
    return hosts;
  }

 private:
  struct Location {
    int host;
    int local_rank;
  };

  std::vector<std::vector<int>> members_;
  std::vector<Location> locations_;
  int self_;
  int fewest_ = members();
  int most_ = 0;
};

}  // namespace roundel

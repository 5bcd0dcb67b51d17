#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "transports/channel.h"

namespace roundel {

/// Which of a group's members are on which host. Members are their indices in the group, and hosts
/// are numbered in the order of their first members.
class HostMap {
 public:
  /// `by_host` and `rank` are in ranks of the job, like `members`.
  HostMap(std::span<const int> members, std::vector<std::vector<int>> by_host, int rank)
      : members_(std::move(by_host)), places_(members.size()), self_(index_of(members, rank)) {
    for (int host = 0; host < count(); ++host) {
      for (int seat = 0; int& member : members_[host]) {
        member = index_of(members, member);
        places_[member] = {host, seat++};
      }
      fewest_ = std::min(fewest_, static_cast<int>(on(host).size()));
      most_ = std::max(most_, static_cast<int>(on(host).size()));
    }
  }

  int count() const { return static_cast<int>(members_.size()); }
  std::span<const int> on(int host) const { return members_[host]; }
  int host_of(int member) const { return places_[member].host; }
  /// A member's index among those of its host.
  int seat_of(int member) const { return places_[member].seat; }
  /// The number of members on the smallest host, and on the largest.
  int fewest() const { return fewest_; }
  int most() const { return most_; }
  int members() const { return static_cast<int>(places_.size()); }

  int self() const { return self_; }
  int host() const { return host_of(self_); }
  int seat() const { return seat_of(self_); }
  std::span<const int> here() const { return on(host()); }

  /// Who deals with `member` on behalf of a host. On its own host, that is the member itself.
  int agent(int host, int member) const { return on(host)[seat_of(member) % on(host).size()]; }
  /// For each seat here, the members whose agent it is.
  std::vector<std::vector<int>> clients() const {
    std::vector<std::vector<int>> by_seat(here().size());
    for (int member = 0; member < members(); ++member) {
      by_seat[seat_of(agent(host(), member))].push_back(member);
    }
    return by_seat;
  }
  /// The most clients that any agent has.
  int most_clients() const {
    int total = 0;
    for (const auto& host : members_)
      total += (static_cast<int>(host.size()) + fewest_ - 1) / fewest_;
    return total;
  }

  /// The other hosts, starting after this one, so that not all turn to the same one first.
  std::vector<int> others() const {
    std::vector<int> hosts;
    for (int distance = 1; distance < count(); ++distance)
      hosts.push_back((host() + distance) % count());
    return hosts;
  }

 private:
  struct Place {
    int host;
    int seat;
  };

  std::vector<std::vector<int>> members_;
  std::vector<Place> places_;
  int self_;
  int fewest_ = members();
  int most_ = 0;
};

}  // namespace roundel

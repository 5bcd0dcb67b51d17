#pragma once

#include <set>
#include <string>
#include <vector>

#include "control/topology/interfaces.h"
#include "control/topology/topology.h"

namespace roundel {

/// The port and interfaces on which a rank listens.
struct ListenAddresses {
  std::string encode() const;
  static ListenAddresses decode(std::string_view bytes);

  int port = 0;
  /// In order of preference. Empty if the whole job is on one machine.
  std::vector<Interface> interfaces;
};

/// The addresses of every rank, and which of them have turned out to be reachable.
class AddressBook {
 public:
  /// A line for the start-up report: whether this rank could reach an interface of rank `owner`.
  struct InterfaceNote {
    int owner;
    std::string note;
    auto operator<=>(const InterfaceNote&) const = default;
  };

  /// `own` holds all of this machine's interfaces, chosen or not.
  AddressBook(const Topology& topology, std::vector<ListenAddresses> addresses_by_rank,
              std::vector<Interface> own)
      : topology_(topology),
        addresses_by_rank_(std::move(addresses_by_rank)),
        own_(std::move(own)) {}

  int port_of(int peer) const { return addresses_by_rank_[peer].port; }
  /// The speed of the slowest rank's best interface, or 0 if it is not known.
  int megabits() const;
  /// The peer's addresses, in the order in which to try them.
  std::vector<Interface> routes_to(int peer);
  /// Records the result of dialing. `problem` is empty if the peer answered.
  void record(int peer, const Interface& route, std::string_view problem);
  const std::set<InterfaceNote>& notes() const { return notes_; }

 private:
  const Topology& topology_;
  std::vector<ListenAddresses> addresses_by_rank_;
  std::vector<Interface> own_;
  /// The (machine, address) pairs that could not be reached. They are tried last.
  std::set<std::pair<int, IpAddress>> failed_addresses_;
  std::set<InterfaceNote> notes_;
};

}  // namespace roundel

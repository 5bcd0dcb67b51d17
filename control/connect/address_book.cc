#include "control/connect/address_book.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/wire.h"

namespace roundel {

std::string ListenAddresses::encode() const {
  Writer writer;
  writer.put(port);
  for (const Interface& interface : interfaces) {
    writer.put_text(interface.name).put(interface.address).put(interface.megabits);
  }
  return writer.bytes();
}

ListenAddresses ListenAddresses::decode(std::string_view bytes) {
  Reader reader(bytes);
  ListenAddresses addresses{reader.get<int>(), {}};
  while (!reader.done()) {
    addresses.interfaces.push_back({.name = std::string(reader.get_text()),
                                    .address = reader.get<IpAddress>(),
                                    .megabits = reader.get<int>()});
  }
  return addresses;
}

int AddressBook::megabits() const {
  const auto best = [](const ListenAddresses& addresses) {
    return addresses.interfaces.empty() ? 0 : addresses.interfaces[0].megabits;
  };
  return best(*std::ranges::min_element(addresses_by_rank_, {}, best));
}

std::vector<Interface> AddressBook::routes_to(int peer) {
  const int machine = topology_.peers[peer].machine;
  if (machine == topology_.self().machine) return {{"lo", IpAddress::loopback()}};
  std::vector<Interface> routes = addresses_by_rank_[peer].interfaces;
  std::erase_if(routes, [&](const Interface& route) {
    if (std::ranges::find(own_, route.address, &Interface::address) == own_.end()) return false;
    record(peer, route, "the address is also that host's own");
    return true;
  });
  // Prefer an address on a shared subnet, since a routed one is likely to be on a slower network.
  std::ranges::stable_sort(routes, {}, [&](const Interface& route) {
    const bool is_adjacent = std::ranges::any_of(own_, [&](const Interface& own) {
      return own.address.shares_prefix(route.address, own.prefix);
    });
    return std::pair(failed_addresses_.contains({machine, route.address}), !is_adjacent);
  });
  return routes;
}

void AddressBook::record(int peer, const Interface& route, std::string_view problem) {
  const std::string& here = topology_.self().hostname;
  if (!problem.empty()) {
    failed_addresses_.emplace(topology_.peers[peer].machine, route.address);
    notes_.insert({peer, fmt::format("{}: rejected from {}, {}", route.label(), here, problem)});
  } else if (!route.address.is_loopback() || addresses_by_rank_[peer].interfaces.empty()) {
    notes_.insert({peer, route.label() + ": chosen"});
  }
}

}  // namespace roundel

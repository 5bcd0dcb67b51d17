#include "control/connect/directory.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/wire.h"

namespace roundel {

std::string Listing::encode() const {
  Writer writer;
  writer.put(port);
  for (const Interface& interface : interfaces) {
    writer.put_text(interface.name).put(interface.address).put(interface.megabits);
  }
  return writer.bytes();
}

Listing Listing::decode(std::string_view bytes) {
  Reader reader(bytes);
  Listing listing{reader.get<int>(), {}};
  while (!reader.done()) {
    listing.interfaces.push_back({.name = std::string(reader.get_text()),
                                  .address = reader.get<IpAddress>(),
                                  .megabits = reader.get<int>()});
  }
  return listing;
}

int Directory::megabits() const {
  const auto best = [](const Listing& listing) {
    return listing.interfaces.empty() ? 0 : listing.interfaces[0].megabits;
  };
  return best(*std::ranges::min_element(listings_, {}, best));
}

std::vector<Interface> Directory::routes_to(int peer) {
  const int machine = topology_.peers[peer].machine;
  if (machine == topology_.self().machine) return {{"lo", IpAddress::loopback()}};
  std::vector<Interface> routes = listings_[peer].interfaces;
  std::erase_if(routes, [&](const Interface& route) {
    if (std::ranges::find(own_, route.address, &Interface::address) == own_.end()) return false;
    record(peer, route, "the address is also that host's own");
    return true;
  });
  // An address beyond a router is likely to be on a slower network than the hosts' common one.
  std::ranges::stable_sort(routes, {}, [&](const Interface& route) {
    const bool is_adjacent = std::ranges::any_of(own_, [&](const Interface& own) {
      return own.address.shares_prefix(route.address, own.prefix);
    });
    return std::pair(disappointments_.contains({machine, route.address}), !is_adjacent);
  });
  return routes;
}

void Directory::record(int peer, const Interface& route, std::string_view problem) {
  const std::string& here = topology_.self().hostname;
  if (!problem.empty()) {
    disappointments_.emplace(topology_.peers[peer].machine, route.address);
    findings_.insert({peer, fmt::format("{}: rejected from {}, {}", route.label(), here, problem)});
  } else if (!route.address.is_loopback() || listings_[peer].interfaces.empty()) {
    findings_.insert({peer, route.label() + ": chosen"});
  }
}

}  // namespace roundel

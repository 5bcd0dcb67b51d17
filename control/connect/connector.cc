#include "control/connect/connector.h"

#include <fmt/core.h>

#include "control/connect/dialer.h"

namespace roundel {
namespace {

/// Enough for a few lost packets, or a peer on a machine that is badly overloaded.
constexpr Seconds kReplyTimeout{20};
/// The delay before the next address is tried in parallel.
constexpr Seconds kRouteDelay{0.25};

}  // namespace

Connector::Connector(const Topology& topology, AddressBook& address_book,
                     const CongestionControl& congestion_control, Reactor& reactor, Handler handler)
    : topology_(topology),
      address_book_(address_book),
      congestion_control_(congestion_control),
      reactor_(reactor),
      acceptor_(reactor, name_of(topology.rank), topology.key, topology.size(),
                [this, handler = std::move(handler)](Connection connection) {
                  const Hello& hello = connection.hello;
                  if (hello.size != topology_.size()) return;
                  congestion_control_.adapt_to_distance(connection.socket);
                  handler({hello.rank, hello.tag, hello.stripe}, std::move(connection.socket));
                }) {}

std::string Connector::name_of(int rank) const {
  return fmt::format("{} {}", topology_.job_id, rank);
}

Task<Connector::DialResult> Connector::dial(ConnectionId id) {
  // The connections for data take turns on equal NICs.
  std::optional<int> turn;
  if (id.tag >= 0) turn = topology_.self().local_rank + id.stripe;
  const std::vector<Route> routes = address_book_.routes_to(id.peer, turn);
  if (routes.empty()) co_return DialResult{{}, "all of its addresses are also this host's own"};
  const int port = address_book_.port_of(id.peer);
  Dialer dialer(reactor_, {.listener_name = name_of(id.peer),
                           .hello = {topology_.rank, topology_.size(), id.tag, id.stripe},
                           .key = [this] { return topology_.key; },
                           .reply_timeout = kReplyTimeout});
  std::optional<Connection> connection;
  for (std::size_t next = 0; next < routes.size() && !connection; ++next) {
    const Route& route = routes[next];
    dialer.add(route.destination.label(), [this, &route, port] {
      return Socket::connect(route.destination.address, port, route.source,
                             congestion_control_.initial());
    });
    const Clock::time_point next_route_at = after(kRouteDelay);
    const bool is_last = next + 1 == routes.size();
    co_await until(
        [&] { return dialer.is_over() || (!is_last && reactor_.is_past(next_route_at)); });
    connection = dialer.take();
  }
  auto route = routes.begin();
  for (const Dialer::Attempt& attempt : dialer.attempts()) {
    // The diagnostics also dial ranks that have exited, which says nothing about their addresses.
    if (id.tag == ConnectionId::kSideTag) break;
    address_book_.record(id.peer, (route++)->destination, attempt.problem);
    if (attempt.problem.empty()) break;
  }
  if (!connection) co_return DialResult{{}, fmt::format("port {} at {}", port, dialer.problems())};
  congestion_control_.adapt_to_distance(connection->socket);
  co_return DialResult{std::move(connection->socket), ""};
}

}  // namespace roundel

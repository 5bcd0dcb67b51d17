#include "control/connect/connector.h"

#include <fmt/core.h>

#include "control/connect/dialer.h"

namespace roundel {
namespace {

/// Enough for a few lost packets, or a peer on a machine that is badly overloaded.
constexpr Seconds kAnswerTime{20};
/// How long a route has to itself before the next is tried too.
constexpr Seconds kHeadStart{0.25};

}  // namespace

Connector::Connector(const Topology& topology, Directory& directory, Reactor& reactor,
                     Handler handler)
    : topology_(topology),
      directory_(directory),
      reactor_(reactor),
      acceptor_(reactor, name_of(topology.rank), topology.key, topology.size(),
                [size = topology.size(), handler = std::move(handler)](Connection connection) {
                  const Hello& hello = connection.hello;
                  if (hello.size != size) return;
                  handler({hello.rank, hello.tag, hello.stripe}, std::move(connection.socket));
                }) {}

std::string Connector::name_of(int rank) const {
  return fmt::format("{} {}", topology_.job_id, rank);
}

Task<Connector::Call> Connector::dial(ConnectionId line) {
  const std::vector<Interface> routes = directory_.routes_to(line.peer);
  if (routes.empty()) co_return Call{{}, "all of its addresses are also this host's own"};
  const int port = directory_.port_of(line.peer);
  Dialer dialer(reactor_, {.listener_name = name_of(line.peer),
                           .hello = {topology_.rank, topology_.size(), line.tag, line.stripe},
                           .key = [this] { return topology_.key; },
                           .answer_time = kAnswerTime});
  std::optional<Connection> connection;
  for (std::size_t next = 0; next < routes.size() && !connection; ++next) {
    const IpAddress address = routes[next].address;
    dialer.add(routes[next].label(), [address, port] { return Socket::connect(address, port); });
    const Clock::time_point turn_ends = after(kHeadStart);
    const bool is_last = next + 1 == routes.size();
    co_await until([&] { return dialer.is_over() || (!is_last && reactor_.is_past(turn_ends)); });
    connection = dialer.take();
  }
  auto route = routes.begin();
  for (const Dialer::Attempt& attempt : dialer.attempts()) {
    directory_.record(line.peer, *route++, attempt.problem);
    if (attempt.problem.empty()) break;
  }
  if (connection) co_return Call{std::move(connection->socket), ""};
  co_return Call{{}, fmt::format("port {} at {}", port, dialer.problems())};
}

}  // namespace roundel

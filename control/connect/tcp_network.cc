#include "control/connect/tcp_network.h"

#include "base/errors.h"
#include "base/failure.h"
#include "control/bootstrap/agreement.h"

namespace roundel {

TcpNetwork::TcpNetwork(Bootstrap& bootstrap, const Topology& topology, const Settings& settings,
                       Doorbell& doorbell, const Deadline& deadline)
    : topology_(topology),
      has_heartbeats_(bootstrap.needs_heartbeats()),
      verdicts_(topology.size()),
      opening_(open_port(bootstrap, topology, settings, own_verdicts_)),
      reactor_([this](const Error& error) { heartbeats_.note_fault(error); }),
      connector_(topology, opening_.directory, reactor_,
                 [this](ConnectionId line, Socket socket) { route(line, std::move(socket)); }),
      heartbeats_(topology, connector_, reactor_, doorbell, settings.peer_timeout),
      data_connections_(connector_, reactor_, doorbell, opening_.directory.megabits()) {
  for (const Socket& listener : opening_.listeners) connector_.serve(listener);
  if (!has_heartbeats_) return;

  const Agreement reached = try_on_all(bootstrap, topology, [&] {
    std::promise<std::string> promise;
    std::future<std::string> findings = promise.get_future();
    reactor_.spawn(greet_neighbours(std::move(promise)));
    while (findings.wait_for(kLongestSleep) != std::future_status::ready) {
      if (!deadline.has_passed()) continue;
      fail(ErrorCode::peer_lost, "no TCP connection came about within ROUNDEL_START_TIMEOUT");
    }
    return findings.get();
  });
  std::set<Directory::Finding> all;
  for (const std::string& statement : reached.require()) {
    for (Reader reader(statement); !reader.done();) {
      all.insert({reader.get<int>(), std::string(reader.get_text())});
    }
  }
  for (const auto& [owner, verdict] : all) verdicts_.at(owner).push_back(verdict);
  reactor_.spawn(heartbeats_.close_ranks());
}

void TcpNetwork::route(ConnectionId line, Socket socket) {
  if (line.tag == ConnectionId::kHeartbeatTag) {
    heartbeats_.converse_with(line.peer, std::move(socket));
  } else if (line.tag == ConnectionId::kSideTag) {
    side_connections_.deliver(std::move(socket));
  } else {
    data_connections_.deliver(line, {std::move(socket), ""});
  }
}

TcpNetwork::Opening TcpNetwork::open_port(Bootstrap& bootstrap, const Topology& topology,
                                          const Settings& settings,
                                          std::vector<std::string>& verdicts) {
  const bool is_one_machine = std::ssize(topology.sharing(&Peer::machine)) == topology.size();
  std::vector<Socket> listeners;
  std::vector<Interface> interfaces;
  const Agreement listening = try_on_all(bootstrap, topology, [&] {
    Listing own;
    std::vector addresses{IpAddress::loopback()};
    if (!is_one_machine) {
      interfaces = list_interfaces();
      own.interfaces = choose_interfaces(interfaces, settings.iface, verdicts);
      addresses = listening_addresses(interfaces, settings.iface);
    }
    listeners = listen_on_one_port(addresses, settings.ports);
    if (listeners.empty()) {
      reject(
          "ports {} to {} are all taken; ROUNDEL_PORTS needs one for each rank of a host, and "
          "without MPI one more on rank 0's, where the ranks meet",
          settings.ports.first, settings.ports.last);
    }
    own.port = listeners[0].port();
    return own.encode();
  });
  std::vector<Listing> listings;
  for (const std::string& one : listening.require()) listings.push_back(Listing::decode(one));
  return {std::move(listeners), {topology, std::move(listings), std::move(interfaces)}};
}

Task<> TcpNetwork::greet_neighbours(std::promise<std::string> findings) {
  std::vector<std::string> problems;
  int pending = 0;
  for (int distance = 1; distance < topology_.size(); distance *= 2, ++pending) {
    reactor_.spawn(greet((topology_.rank + distance) % topology_.size(), problems, pending));
  }
  co_await until([&] { return pending == 0; });
  if (!problems.empty()) {
    findings.set_exception(std::make_exception_ptr(Error(ErrorCode::system, problems[0])));
    co_return;
  }
  Writer writer;
  for (const std::string& verdict : own_verdicts_) writer.put(topology_.rank).put_text(verdict);
  for (const auto& [owner, text] : opening_.directory.findings()) writer.put(owner).put_text(text);
  findings.set_value(writer.bytes());
}

Task<> TcpNetwork::greet(int peer, std::vector<std::string>& problems, int& pending) {
  Connector::Call call = co_await connector_.dial({peer, ConnectionId::kHeartbeatTag});
  if (call.socket) {
    heartbeats_.converse_with(peer, std::move(call.socket));
  } else {
    problems.emplace_back(error_of(unreachable(topology_, peer, call.problem)).what());
  }
  --pending;
}

}  // namespace roundel

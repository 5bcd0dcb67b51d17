#include "control/bootstrap/tcp_rendezvous.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <strings.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <thread>

#include <sys/socket.h>
#include "base/errors.h"
#include "base/failure.h"
#include "base/net/resolver.h"
#include "control/topology/interfaces.h"

namespace roundel {
namespace {

/// Returns nothing if the text is neither a name nor an address.
std::optional<std::string> parse_host(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  const bool is_plain = std::ranges::all_of(text, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_';
  });
  if (is_plain && !text.empty()) return std::string(text);
  if (!text.starts_with('[') || !text.ends_with(']')) return std::nullopt;
  const auto address = IpAddress::parse(std::string(text.substr(1, text.size() - 2)));
  return address ? std::optional(address->text()) : std::nullopt;
}

/// While rank 0 is not yet listening, the kernel may pick its port as the source port of a client
/// on the same host, which connects that socket to itself.
Socket connect_unless_to_itself(const IpAddress& address, int port) {
  Socket socket = Socket::connect(address, port);
  if (!socket || socket.port() != port) return socket;
  const linger reset{.l_onoff = 1, .l_linger = 0};  // Frees the port for rank 0 at once.
  setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
  return {};
}

}  // namespace

RendezvousAddress RendezvousAddress::parse(std::string_view text) {
  const auto expect = [&](bool holds, std::string_view what) {
    if (holds) return;
    reject("ROUNDEL_RENDEZVOUS is '{}', but it must be tcp://HOST[,HOST...]:PORT, {}", text, what);
  };
  constexpr std::string_view kScheme = "tcp://";
  expect(strcasecmp(std::string(text.substr(0, kScheme.size())).c_str(), "tcp://") == 0,
         "or the name of a local socket");
  std::string_view rest = text.substr(kScheme.size());
  if (rest.ends_with('/')) rest.remove_suffix(1);

  RendezvousAddress rendezvous;
  const std::size_t colon = rest.rfind(':');
  const std::string_view port = colon == std::string_view::npos ? "" : rest.substr(colon + 1);
  const char* end = std::from_chars(port.begin(), port.end(), rendezvous.port).ptr;
  expect(end == port.end() && rendezvous.port >= 1 && rendezvous.port <= 65535,
         "with a port from 1 to 65535");

  for (std::size_t start = 0; start <= colon;) {
    const std::size_t comma = std::min(rest.find(',', start), colon);
    const std::optional<std::string> host = parse_host(rest.substr(start, comma - start));
    expect(host.has_value(), "where a HOST is a name, an IPv4 address or an IPv6 one in brackets");
    rendezvous.hosts.push_back(host.value_or(""));
    start = comma + 1;
  }
  return rendezvous;
}

std::string RendezvousAddress::text() const {
  std::vector<std::string> spelled = hosts;
  for (std::string& host : spelled) {
    if (host.find(':') != std::string::npos) host = fmt::format("[{}]", host);
  }
  return fmt::format("tcp://{}:{}", fmt::join(spelled, ","), port);
}

bool RendezvousAddress::is_loopback() const {
  return std::ranges::all_of(hosts, [](const std::string& host) {
    const std::optional<IpAddress> address = IpAddress::parse(host);
    return address ? address->is_loopback() : strcasecmp(host.c_str(), "localhost") == 0;
  });
}

TcpRendezvous::TcpRendezvous(const RendezvousAddress& rendezvous, const std::function<Key()>& key,
                             RankAndSize rank_and_size, std::string_view iface,
                             const Deadline& deadline)
    : StarBootstrap(rank_and_size, deadline) {
  if (rank_and_size.size == 1) return;
  if (rank_and_size.rank == 0) {
    host(rendezvous, key(), iface);
    return;
  }
  std::optional<EncryptedSocket> socket;
  while (!socket) socket = await_start(dial(rendezvous, key), deadline);
  connect(std::move(*socket));
}

// ROUNDEL_IFACE often names a faster network than the one in the rendezvous address. So rank 0 also
// listens on those of its own addresses that the rendezvous address names.
void TcpRendezvous::host(const RendezvousAddress& rendezvous, const Key& key,
                         std::string_view iface) {
  const bool is_limited = !iface.empty() && !rendezvous.is_loopback();
  const std::vector<Interface> own = is_limited ? list_interfaces() : std::vector<Interface>();
  std::vector unserved{IpAddress::loopback()};
  try {
    if (!rendezvous.is_loopback()) unserved = listening_addresses(own, iface);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is raised on all ranks later.
  }
  Resolver resolver(is_limited ? rendezvous.hosts : std::vector<std::string>());
  const auto listen_at_new_addresses = [&](Acceptor& acceptor) {
    for (const IpAddress& address : resolver.take_new_addresses()) {
      if (address.is_loopback() || std::ranges::count(own, address, &Interface::address) > 0) {
        unserved.push_back(address);
      }
    }
    for (const IpAddress& address : std::exchange(unserved, {})) {
      listen(acceptor, address, rendezvous);
    }
  };
  const std::string where = rendezvous.text() + (is_limited ? " (limited by ROUNDEL_IFACE)" : "");
  connect(accept_ranks({where, listen_at_new_addresses}, key, size(), deadline()));
}

void TcpRendezvous::listen(Acceptor& acceptor, const IpAddress& address,
                           const RendezvousAddress& rendezvous) {
  Socket& listener = listeners_[address];
  if (listener) return;
  // If this job replaces another, the old rank 0 may need a moment to exit.
  const Deadline briefly{std::min(deadline().time, after(Seconds(2))), deadline().check_interrupt};
  while (!(listener = Socket::listen(address, rendezvous.port))) {
    if (briefly.has_passed()) {
      fail(ErrorCode::system,
           "rank 0 cannot listen at {}, since the port is in use; name a free one in "
           "ROUNDEL_RENDEZVOUS=tcp://HOST:PORT on all ranks",
           rendezvous.text());
    }
    std::this_thread::sleep_for(kMaxSleep);
  }
  acceptor.serve(listener);
}

Connection TcpRendezvous::dial(const RendezvousAddress& rendezvous,
                               const std::function<Key()>& key) const {
  constexpr Seconds kMaxBackoff{0.25};
  Reactor reactor;
  Dialer dialer(reactor, rank_zero_dial_options({rank(), size()}, key, kMaxBackoff));
  // Rank 0 listens at 127.0.0.1, however loopback was spelled.
  Resolver resolver(rendezvous.is_loopback() ? std::vector{IpAddress::loopback().text()}
                                             : rendezvous.hosts);
  // A rejection is final, unless an unresolved name may still lead to this job's own rank 0.
  const auto is_refused = [&] { return dialer.is_refused() && resolver.problems().empty(); };
  const auto is_over = [&] {
    for (const IpAddress& address : resolver.take_new_addresses()) {
      dialer.add(address.text(), [address, &rendezvous] {
        return connect_unless_to_itself(address, rendezvous.port);
      });
    }
    return dialer.is_over() || is_refused();
  };
  if (!deadline().has_passed()) reactor.run_until(is_over, deadline());
  if (std::optional<Connection> connection = dialer.take()) return std::move(*connection);
  if (is_refused()) {
    fail(ErrorCode::peer_lost,
         "rank 0 at {} turned this rank away: they differ in ROUNDEL_SECRET or ROUNDEL_SECRET_FILE "
         "or, with neither set, share no home; or something else is using that port",
         rendezvous.text());
  }
  std::vector<std::string> problems = resolver.problems();
  if (!dialer.attempts().empty()) problems.push_back(dialer.problems());
  if (problems.empty()) problems.emplace_back("it answered, but did not start the job");
  throw error_of(
      {.kind = Failure::Kind::absent,
       .rank = 0,
       .detail = fmt::format("rank 0 could not be reached at {} within ROUNDEL_START_TIMEOUT ({})",
                             rendezvous.text(), fmt::join(problems, "; "))});
}

}  // namespace roundel

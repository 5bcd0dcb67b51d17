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

/// Nothing if it is neither a name nor an address.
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

/// While rank 0 is not listening, the kernel may give a caller on its host that very port, and
/// connect the socket to itself.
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

  RendezvousAddress place;
  const std::size_t colon = rest.rfind(':');
  const std::string_view port = colon == std::string_view::npos ? "" : rest.substr(colon + 1);
  const char* end = std::from_chars(port.begin(), port.end(), place.port).ptr;
  expect(end == port.end() && place.port >= 1 && place.port <= 65535,
         "with a port from 1 to 65535");

  for (std::size_t start = 0; start <= colon;) {
    const std::size_t comma = std::min(rest.find(',', start), colon);
    const std::optional<std::string> host = parse_host(rest.substr(start, comma - start));
    expect(host.has_value(), "where a HOST is a name, an IPv4 address or an IPv6 one in brackets");
    place.hosts.push_back(host.value_or(""));
    start = comma + 1;
  }
  return place;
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

TcpRendezvous::TcpRendezvous(const RendezvousAddress& place, const std::function<Key()>& key,
                             RankAndSize seat, std::string_view iface, const Deadline& deadline)
    : Star(seat, deadline) {
  if (seat.size == 1) return;
  if (seat.rank == 0) {
    host(place, key(), iface);
    return;
  }
  std::optional<EncryptedSocket> socket;
  while (!socket) socket = await_start(dial(place, key), deadline);
  connect(std::move(*socket));
}

// ROUNDEL_IFACE often names a faster network than the one on which the others were told to call. So
// rank 0 also listens at those of its own addresses that the place names.
void TcpRendezvous::host(const RendezvousAddress& place, const Key& key, std::string_view iface) {
  const bool is_limited = !iface.empty() && !place.is_loopback();
  const std::vector<Interface> own = is_limited ? list_interfaces() : std::vector<Interface>();
  std::vector unserved{IpAddress::loopback()};
  try {
    if (!place.is_loopback()) unserved = listening_addresses(own, iface);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): all ranks get it once they have met.
  }
  Resolver resolver(is_limited ? place.hosts : std::vector<std::string>());
  const auto listen_at_new_addresses = [&](Acceptor& acceptor) {
    for (const IpAddress& address : resolver.take_new_addresses()) {
      if (address.is_loopback() || std::ranges::count(own, address, &Interface::address) > 0) {
        unserved.push_back(address);
      }
    }
    for (const IpAddress& address : std::exchange(unserved, {})) listen(acceptor, address, place);
  };
  const std::string where = place.text() + (is_limited ? " (limited by ROUNDEL_IFACE)" : "");
  connect(admit_members({where, listen_at_new_addresses}, key, size(), deadline()));
}

void TcpRendezvous::listen(Acceptor& acceptor, const IpAddress& address,
                           const RendezvousAddress& place) {
  Socket& listener = listeners_[address];
  if (listener) return;
  // The rank 0 of a job that is being replaced may need a moment to end.
  const Deadline briefly{std::min(deadline().time, after(Seconds(2))), deadline().check_interrupt};
  while (!(listener = Socket::listen(address, place.port))) {
    if (briefly.has_passed()) {
      fail(ErrorCode::system,
           "rank 0 cannot listen at {}, since the port is in use; name a free one in "
           "ROUNDEL_RENDEZVOUS=tcp://HOST:PORT on all ranks",
           place.text());
    }
    std::this_thread::sleep_for(kLongestSleep);
  }
  acceptor.serve(listener);
}

Connection TcpRendezvous::dial(const RendezvousAddress& place,
                               const std::function<Key()>& key) const {
  constexpr Seconds kLongestPause{0.25};
  Reactor reactor;
  Dialer dialer(reactor, calling_rank_zero({rank(), size()}, key, kLongestPause));
  // Rank 0 listens at 127.0.0.1, however loopback was spelled.
  Resolver resolver(place.is_loopback() ? std::vector{IpAddress::loopback().text()} : place.hosts);
  // A refusal is final unless another address may yet lead to this job's own rank 0.
  const auto is_refused = [&] { return dialer.is_refused() && resolver.problems().empty(); };
  const auto is_over = [&] {
    for (const IpAddress& address : resolver.take_new_addresses()) {
      dialer.add(address.text(),
                 [address, &place] { return connect_unless_to_itself(address, place.port); });
    }
    return dialer.is_over() || is_refused();
  };
  if (!deadline().has_passed()) reactor.run_until(is_over, deadline());
  if (std::optional<Connection> connection = dialer.take()) return std::move(*connection);
  if (is_refused()) {
    fail(ErrorCode::peer_lost,
         "rank 0 at {} turned this rank away: they differ in ROUNDEL_SECRET or ROUNDEL_SECRET_FILE "
         "or, with neither set, share no home; or something else is using that port",
         place.text());
  }
  std::vector<std::string> problems = resolver.problems();
  if (!dialer.attempts().empty()) problems.push_back(dialer.problems());
  if (problems.empty()) problems.emplace_back("it answered, but did not start the job");
  throw error_of(
      {.kind = Failure::Kind::absent,
       .rank = 0,
       .detail = fmt::format("rank 0 could not be reached at {} within ROUNDEL_START_TIMEOUT ({})",
                             place.text(), fmt::join(problems, "; "))});
}

}  // namespace roundel

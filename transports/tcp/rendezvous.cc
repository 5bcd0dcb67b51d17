#include "transports/tcp/rendezvous.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <strings.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <thread>

#include "base/errors.h"
#include "transports/tcp/dialer.h"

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

Socket listen_at(const MeetingPlace& place, const Patience& patience) {
  // The rank 0 of a job that is being replaced may need a moment to end.
  const Patience briefly{std::min(patience.deadline, after(Seconds(2))), patience.check_interrupt};
  while (true) {
    Socket listener = Socket::listen({place.port, place.port}, place.is_loopback());
    if (listener) return listener;
    if (briefly.exhausted()) {
      fail(ErrorCode::system,
           "rank 0 cannot listen at {}, since the port is in use; name a free one in "
           "ROUNDEL_RENDEZVOUS=tcp://HOST:PORT on all ranks",
           place.text());
    }
    std::this_thread::sleep_for(kLongestSleep);
  }
}

}  // namespace

MeetingPlace MeetingPlace::parse(std::string_view text) {
  const auto expect = [&](bool holds, std::string_view what) {
    if (holds) return;
    reject("ROUNDEL_RENDEZVOUS is '{}', but it must be tcp://HOST[,HOST...]:PORT, {}", text, what);
  };
  constexpr std::string_view kScheme = "tcp://";
  expect(strcasecmp(std::string(text.substr(0, kScheme.size())).c_str(), "tcp://") == 0,
         "or the name of a local socket");
  std::string_view rest = text.substr(kScheme.size());
  if (rest.ends_with('/')) rest.remove_suffix(1);

  MeetingPlace place;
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

std::string MeetingPlace::text() const {
  std::vector<std::string> spelled = hosts;
  for (std::string& host : spelled) {
    if (host.find(':') != std::string::npos) host = fmt::format("[{}]", host);
  }
  return fmt::format("tcp://{}:{}", fmt::join(spelled, ","), port);
}

bool MeetingPlace::is_loopback() const {
  return std::ranges::all_of(hosts, [](const std::string& host) {
    const std::optional<IpAddress> address = IpAddress::parse(host);
    return address ? address->is_loopback() : strcasecmp(host.c_str(), "localhost") == 0;
  });
}

TcpRendezvous::TcpRendezvous(const MeetingPlace& place, const std::function<std::string()>& secret,
                             Seat seat, const Patience& patience)
    : Star(seat, patience) {
  if (seat.size == 1) return;
  if (seat.rank != 0) {
    connect({dial_rank_zero(place, secret, seat, patience)});
    return;
  }
  listener_ = listen_at(place, patience);
  const Entrance entrance{listener_.descriptor(), [&] { return connection_of(listener_.accept()); },
                          place.text()};
  connect(admit_members(entrance, secret(), seat.size, patience));
}

}  // namespace roundel

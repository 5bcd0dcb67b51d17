#include "transports/tcp/switchboard.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/wire.h"
#include "transports/meeting/secret.h"
#include "transports/socket_io.h"

namespace roundel {
namespace {

/// Enough for a few lost packets, or a peer on a machine that is badly overloaded.
constexpr Seconds kAnswerTime{20};
/// How long a route has to itself before the next is tried too.
constexpr Seconds kHeadStart{0.25};
/// A member that was dropped in a crowd of strangers calls again.
constexpr int kMostCalls = 5;
constexpr std::string_view kWelcome = "!";

}  // namespace

struct Switchboard::Attempt {
  Interface route;
  Socket socket{};
  std::string problem = "no answer";
  std::optional<Strand> strand{};
};

std::string Switchboard::banner_of(int rank) const {
  return fmt::format("roundel {} {:7}\n", topology_.job_id, rank);
}

Task<> Switchboard::answer(Socket listener, Handler handler) {
  while (true) {
    co_await until([&] { return reactor_.is_ready(listener, POLLIN); });
    if (Socket socket = listener.accept()) reactor_.spawn(admit(std::move(socket), handler));
  }
}

Task<> Switchboard::admit(Socket socket, const Handler& handler) {
  const std::uint64_t serial = callers_++;
  unproven_.insert(serial);
  if (unproven_.size() > kMostStrangers) unproven_.erase(unproven_.begin());
  const auto has_expired = [&, deadline = after(kAnswerTime)] {
    return reactor_.is_past(deadline) || !unproven_.contains(serial);
  };
  const std::string& secret = topology_.secret;
  co_await reactor_.send(socket, banner_of(topology_.rank), has_expired);
  const auto hello = co_await reactor_.receive(socket, secret.size() + sizeof(Line), has_expired);
  unproven_.erase(serial);
  if (!hello || !starts_with_secret(*hello, secret)) co_return;
  const auto line = Reader(std::string_view(*hello).substr(secret.size())).get<Line>();
  if (line.peer < 0 || line.peer >= topology_.size()) co_return;
  if (send_some(socket.descriptor(), kWelcome) == kWelcome.size()) handler(line, std::move(socket));
}

Task<Switchboard::Call> Switchboard::dial(Line line) {
  const int peer = std::exchange(line.peer, topology_.rank);
  const std::string hello = topology_.secret + Writer().put(line).bytes();
  for (int calls = 0; calls < kMostCalls; ++calls) {
    Call call = co_await find_route(peer);
    if (!call.socket) co_return call;
    const auto has_expired = [&, deadline = after(kAnswerTime)] {
      return reactor_.is_past(deadline);
    };
    co_await reactor_.send(call.socket, hello, has_expired);
    const auto welcome = co_await reactor_.receive(call.socket, kWelcome.size(), has_expired);
    if (welcome) co_return call;
  }
  co_return Call{{}, "it keeps hanging up"};
}

Task<> Switchboard::attempt(Attempt& attempt, int peer) {
  const std::string expected = banner_of(peer);
  const auto has_expired = [&, deadline = after(kAnswerTime)] {
    return reactor_.is_past(deadline);
  };
  Socket socket = Socket::connect(attempt.route.address, directory_.port_of(peer));
  int error = socket.error();
  if (error == 0) {
    co_await until([&] { return reactor_.is_ready(socket, POLLIN) || has_expired(); });
    error = socket.error();
  }
  if (error != 0) {
    attempt.problem = std::generic_category().message(error);
    co_return;
  }
  const auto banner = co_await reactor_.receive(socket, expected.size(), has_expired);
  if (banner == expected) {
    attempt.socket = std::move(socket);
    attempt.problem.clear();
  } else if (banner) {
    attempt.problem = "something else answers";
  }
}

Task<Switchboard::Call> Switchboard::find_route(int peer) {
  const std::vector<Interface> routes = directory_.routes_to(peer);
  std::list<Attempt> attempts;
  const auto has_won = [](const Attempt& one) { return one.problem.empty(); };
  const auto is_over = [&] {
    bool all_have_ended = true;
    for (Attempt& one : attempts) all_have_ended &= one.strand.value().finish();
    return all_have_ended || std::ranges::any_of(attempts, has_won);
  };
  for (const Interface& route : routes) {
    Attempt& next = attempts.emplace_back();
    next.route = route;
    next.strand.emplace(attempt(next, peer));
    const Clock::time_point turn_ends = after(kHeadStart);
    const bool is_last = attempts.size() == routes.size();
    co_await until([&] { return is_over() || (!is_last && reactor_.is_past(turn_ends)); });
    if (std::ranges::any_of(attempts, has_won)) break;
  }

  std::vector<std::string> problems;
  for (Attempt& one : attempts) {
    directory_.record(peer, one.route, one.problem);
    if (has_won(one)) co_return Call{std::move(one.socket), ""};
    problems.push_back(fmt::format("{}: {}", one.route.label(), one.problem));
  }
  if (routes.empty()) co_return Call{{}, "all of its addresses are also this host's own"};
  co_return Call{{},
                 fmt::format("port {} at {}", directory_.port_of(peer), fmt::join(problems, "; "))};
}

}  // namespace roundel

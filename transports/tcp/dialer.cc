#include "transports/tcp/dialer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <netdb.h>
#include <poll.h>

#include <algorithm>
#include <future>
#include <map>
#include <thread>

#include "base/errors.h"
#include "transports/socket_io.h"

namespace roundel {
namespace {

constexpr Seconds kBannerTime{5};
constexpr Seconds kLookupPause{0.5};
constexpr Seconds kShortestRedial{0.005};
constexpr Seconds kLongestRedial{0.25};
constexpr Seconds kRedialAfterRefusal{2};

struct Resolution {
  std::vector<IpAddress> addresses;
  std::string problem;
};

Resolution resolve_name(const std::string& name) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(name.c_str(), nullptr, &hints, &found); error != 0) {
    return {{}, gai_strerror(error)};
  }
  Resolution resolution;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    if (const auto address = IpAddress::from(entry->ai_addr)) {
      resolution.addresses.push_back(*address);
    }
  }
  freeaddrinfo(found);
  return resolution;
}

/// A lookup can block for a minute and cannot be interrupted, so nobody joins its thread.
std::future<Resolution> resolve_in_background(const std::string& name) {
  std::packaged_task<Resolution()> task([name] {
    become_helper_thread("roundel-lookup");
    return resolve_name(name);
  });
  std::future<Resolution> result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

class Dialer {
 public:
  Dialer(const MeetingPlace& place, const std::function<std::string()>& secret, Seat seat,
         const Patience& patience)
      : place_(place), secret_(secret), seat_(seat), patience_(patience) {
    if (place.is_loopback()) {
      lines_[IpAddress::loopback()];  // Rank 0 listens there, however loopback was spelled.
      return;
    }
    for (const std::string& host : place.hosts) {
      if (const std::optional<IpAddress> address = IpAddress::parse(host)) {
        lines_[*address];
      } else {
        names_[host];
      }
    }
  }

  Connection dial() {
    for (Seconds nap = kShortestRedial; !patience_.exhausted();
         nap = std::min<Seconds>(2 * nap, kLongestSleep)) {
      look_up_names();
      std::vector<pollfd> watched;
      for (auto& [address, line] : lines_) {
        if (!line.socket && Clock::now() >= line.due) call(address, line);
        watched.push_back({line.socket.get(), POLLIN, 0});
      }
      poll(watched.data(), watched.size(), static_cast<int>(1000 * nap.count()));
      for (auto& [address, line] : lines_) {
        if (hears_banner(line) && is_admitted(line)) {
          return connection_of(std::move(line.socket));
        }
      }
    }
    fail(ErrorCode::peer_lost,
         "rank 0 could not be reached at {} within ROUNDEL_START_TIMEOUT ({})", place_.text(),
         outcomes());
  }

 private:
  struct Name {
    std::future<Resolution> lookup;
    Clock::time_point due;
    std::string problem = "no answer from the resolver";
  };

  /// The calls to one address.
  struct Line {
    void hang_up(std::string why) {
      socket = {};
      outcome = std::move(why);
      due = after(pause);
      pause = std::min(2 * pause, kLongestRedial);
    }

    Socket socket;
    std::string heard;
    /// When to give up on the socket, or to call again if there is none.
    Clock::time_point due;
    Seconds pause = kShortestRedial;
    std::string outcome = "no answer";
    bool refused = false;
  };

  /// Again and again, since a name may appear late or move to another address.
  void look_up_names() {
    for (auto& [text, name] : names_) {
      if (!name.lookup.valid() && Clock::now() >= name.due) {
        name.lookup = resolve_in_background(text);
      }
      if (!name.lookup.valid() || name.lookup.wait_for(Seconds(0)) != std::future_status::ready) {
        continue;
      }
      const Resolution resolution = name.lookup.get();
      for (const IpAddress& address : resolution.addresses) lines_[address];
      name.problem = resolution.problem;
      name.due = after(kLookupPause);
    }
  }

  void call(const IpAddress& address, Line& line) const {
    line.socket = Socket::connect(address, place_.port);
    line.heard.clear();
    line.due = after(kBannerTime);
    if (!line.socket) {
      line.hang_up(std::generic_category().message(line.socket.error()));
    } else if (line.socket.port() == place_.port) {
      // It may have reached itself. A reset frees the port for rank 0 at once.
      const linger reset{.l_onoff = 1, .l_linger = 0};
      setsockopt(line.socket.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
      line.hang_up(line.outcome);
    }
  }

  static bool hears_banner(Line& line) {
    if (!line.socket) return false;
    errno = line.socket.error();
    if (errno != 0 ||
        !receive_more(line.socket.descriptor(), line.heard, kRendezvousBanner.size())) {
      line.hang_up(errno != 0 ? std::generic_category().message(errno) : "it hung up");
    } else if (line.heard == kRendezvousBanner) {
      return true;
    } else if (!kRendezvousBanner.starts_with(line.heard)) {
      line.hang_up("what answers there is not this version of Roundel");
    } else if (Clock::now() >= line.due) {
      line.hang_up("no answer");
    }
    return false;
  }

  bool is_admitted(Line& line) {
    const Admission admission =
        ask_for_admission(line.socket.descriptor(), secret_(), seat_, patience_);
    if (admission == Admission::cut_off) line.hang_up("it answered, but did not start the job");
    if (admission == Admission::wrong_secret) note_refusal(line);
    return admission == Admission::granted;
  }

  /// It is final unless another address may yet lead to this job's own rank 0.
  void note_refusal(Line& line) {
    line.pause = kRedialAfterRefusal;
    line.hang_up("it has another ROUNDEL_SECRET");
    line.refused = true;
    if (std::ranges::all_of(lines_, [](const auto& other) { return other.second.refused; }) &&
        std::ranges::all_of(names_, [](const auto& name) { return name.second.problem.empty(); })) {
      fail(ErrorCode::peer_lost,
           "rank 0 at {} turned this rank away: they differ in ROUNDEL_SECRET or "
           "ROUNDEL_SECRET_FILE, or another job is using that port",
           place_.text());
    }
  }

  std::string outcomes() const {
    std::vector<std::string> parts;
    for (const auto& [text, name] : names_) {
      if (!name.problem.empty()) parts.push_back(text + ": " + name.problem);
    }
    for (const auto& [address, line] : lines_)
      parts.push_back(address.text() + ": " + line.outcome);
    return fmt::to_string(fmt::join(parts, "; "));
  }

  const MeetingPlace& place_;
  const std::function<std::string()>& secret_;
  Seat seat_;
  const Patience& patience_;
  std::map<std::string, Name> names_;
  std::map<IpAddress, Line> lines_;
};

}  // namespace

Connection connection_of(Socket socket) {
  if (!socket) return nullptr;
  const auto owner = std::make_shared<Socket>(std::move(socket));
  return {owner, &owner->descriptor()};
}

Connection dial_rank_zero(const MeetingPlace& place, const std::function<std::string()>& secret,
                          Seat seat, const Patience& patience) {
  return Dialer(place, secret, seat, patience).dial();
}

}  // namespace roundel

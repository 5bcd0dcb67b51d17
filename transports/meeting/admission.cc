#include "transports/meeting/admission.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <deque>

#include "base/errors.h"
#include "base/wire.h"
#include "transports/socket_io.h"

namespace roundel {
namespace {

/// For a greeting, and for its answer. A member that is slower just tries again.
constexpr Seconds kGreetingTime{10};
/// Far fewer than `kMostStrangers`, so that a flood cannot push a member out before it is heard.
constexpr int kArrivalsPerRound = 16;

std::string name_ranks(std::vector<int> ranks) {
  constexpr std::size_t kMostNamed = 16;
  const std::size_t others = ranks.size() - std::min(ranks.size(), kMostNamed);
  ranks.resize(ranks.size() - others);
  return fmt::format("rank {}{}", fmt::join(ranks, ", "),
                     others > 0 ? fmt::format(" and {} more", others) : "");
}

/// Never waits. A peer that leaves a socket's buffer full of these is not worth hearing from.
void tell(const Descriptor& socket, std::string_view bytes) {
  if (send_some(socket, bytes) != bytes.size()) shutdown(socket.get(), SHUT_RDWR);
}

void tell(const Descriptor& socket, const Notice& notice) {
  tell(socket, Writer().put_text(encode_notice(notice)).view());
}

/// A member says nothing between its greeting and the start.
bool has_left(const Descriptor& member) {
  pollfd watched{member.get(), POLLIN, 0};
  return poll(&watched, 1, 0) > 0;
}

class Doorkeeper {
 public:
  Doorkeeper(const Entrance& entrance, const std::string& secret, int size)
      : entrance_(entrance), secret_(secret), members_(size), has_come_(size) {}

  std::vector<Connection> admit_all(const Patience& patience) && {
    while (present_ < std::ssize(members_)) {
      if (patience.exhausted()) give_up();
      report_progress();
      serve();
    }
    tell_members({Notice::Kind::start});
    return std::move(members_);
  }

 private:
  struct Newcomer {
    Connection connection;
    Clock::time_point deadline = after(kGreetingTime);
    std::string heard{};
  };

  void serve() {
    std::vector<pollfd> watched{{entrance_.listener.get(), POLLIN, 0}};
    for (std::size_t rank = 1; rank < members_.size(); ++rank) {
      watched.push_back({members_[rank] ? members_[rank]->get() : -1, POLLIN, 0});
    }
    for (const Newcomer& newcomer : newcomers_) {
      watched.push_back({newcomer.connection->get(), POLLIN, 0});
    }
    if (poll(watched.data(), watched.size(), kLongestSleep.count()) < 0 && errno == EINVAL) {
      fail(ErrorCode::system, "rank 0 needs a socket for each of {} ranks; raise `ulimit -n`",
           members_.size());
    }

    std::size_t next = 1;
    for (; next < members_.size(); ++next) {
      if (watched[next].revents != 0) vacate(next);
    }
    for (Newcomer& newcomer : newcomers_) {
      if (watched[next++].revents != 0) hear(newcomer);
    }
    std::erase_if(newcomers_, [now = Clock::now()](const Newcomer& newcomer) {
      return !newcomer.connection || now > newcomer.deadline;
    });
    if (watched[0].revents != 0) open_the_door();
  }

  void open_the_door() {
    for (int arrival = 0; arrival < kArrivalsPerRound; ++arrival) {
      Connection connection = entrance_.accept();
      if (!connection) return;
      tell(*connection, kRendezvousBanner);
      newcomers_.push_back({std::move(connection)});
      // Each rank that is still missing has a place beside the strangers.
      if (newcomers_.size() + present_ > kMostStrangers + members_.size()) newcomers_.pop_front();
    }
  }

  void hear(Newcomer& newcomer) {
    const bool is_open = receive_more(*newcomer.connection, newcomer.heard, kGreetingBytes);
    if (is_open && newcomer.heard.size() < kGreetingBytes) return;
    Connection connection = std::move(newcomer.connection);
    if (!is_open) return;
    if (const std::optional<Seat> seat = decode_greeting(newcomer.heard, secret_)) {
      let_in(*seat, std::move(connection));
    } else {
      turned_away_ = true;
      tell(*connection, {Notice::Kind::wrong_secret});
    }
  }

  void let_in(Seat seat, Connection connection) {
    if (seat.size != std::ssize(members_)) {
      call_off(*connection,
               fmt::format("the job's size (ROUNDEL_SIZE or WORLD_SIZE) is {} on rank 0, but {} on "
                           "rank {}",
                           members_.size(), seat.size, seat.rank));
    }
    if (members_[seat.rank] && has_left(*members_[seat.rank])) vacate(seat.rank);
    if (seat.rank == 0 || members_[seat.rank]) {
      call_off(*connection,
               fmt::format("two processes have ROUNDEL_RANK={0} or RANK={0}", seat.rank));
    }
    members_[seat.rank] = std::move(connection);
    has_come_[seat.rank] = true;
    ++present_;
    has_news_ = true;
  }

  void vacate(std::size_t rank) {
    members_[rank].reset();
    --present_;
  }

  /// So that a member whose time runs out first can name the absent too.
  void report_progress() {
    if (!has_news_ || Clock::now() < next_report_) return;
    tell_members({Notice::Kind::waiting, absentees()});
    has_news_ = false;
    next_report_ = after(kLongestSleep);
  }

  std::string absentees() const {
    std::vector<int> unseen;
    std::vector<int> gone;
    for (int rank = 1; rank < std::ssize(members_); ++rank) {
      if (!members_[rank]) (has_come_[rank] ? gone : unseen).push_back(rank);
    }
    if (unseen.empty()) return name_ranks(gone) + " left, and did not come back";
    return fmt::format("{} did not start or could not reach {}", name_ranks(unseen),
                       entrance_.place);
  }

  void tell_members(const Notice& notice) const {
    for (const Connection& member : members_) {
      if (member) tell(*member, notice);
    }
  }

  [[noreturn]] void call_off(const Descriptor& culprit, const std::string& reason) const {
    tell(culprit, {Notice::Kind::misconfigured, reason});
    tell_members({Notice::Kind::misconfigured, reason});
    reject("{}", reason);
  }

  [[noreturn]] void give_up() const {
    const std::string reason =
        fmt::format("{} within ROUNDEL_START_TIMEOUT{}", absentees(),
                    turned_away_ ? "; a process with another ROUNDEL_SECRET was turned away" : "");
    tell_members({Notice::Kind::gave_up, reason});
    fail(ErrorCode::peer_lost, "{}", reason);
  }

  const Entrance& entrance_;
  const std::string& secret_;
  std::vector<Connection> members_;
  std::vector<bool> has_come_;
  int present_ = 1;
  std::deque<Newcomer> newcomers_;
  bool turned_away_ = false;
  bool has_news_ = false;
  Clock::time_point next_report_;
};

}  // namespace

std::vector<Connection> admit_members(const Entrance& entrance, const std::string& secret, int size,
                                      const Patience& patience) {
  return Doorkeeper(entrance, secret, size).admit_all(patience);
}

Admission ask_for_admission(const Descriptor& socket, const std::string& secret, Seat seat,
                            const Patience& patience) {
  Patience wait{std::min(patience.deadline, after(kGreetingTime)), patience.check_interrupt};
  if (!send_bytes(socket, encode_greeting(secret, seat), wait)) return Admission::cut_off;
  std::string absentees;
  while (!wait.exhausted()) {
    const auto notice = decode_notice(receive_frame(socket, Notice::kLongest, wait).value_or(""));
    if (!notice) break;
    switch (notice->kind) {
      case Notice::Kind::start: return Admission::granted;
      case Notice::Kind::wrong_secret: return Admission::wrong_secret;
      case Notice::Kind::misconfigured: reject("{}", notice->text);
      case Notice::Kind::gave_up: fail(ErrorCode::peer_lost, "{}", notice->text);
      case Notice::Kind::waiting: absentees = notice->text; wait.deadline = patience.deadline;
    }
  }
  if (!absentees.empty() && patience.exhausted()) {
    fail(ErrorCode::peer_lost, "{} within ROUNDEL_START_TIMEOUT", absentees);
  }
  return Admission::cut_off;
}

}  // namespace roundel

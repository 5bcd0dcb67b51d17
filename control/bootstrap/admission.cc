#include "control/bootstrap/admission.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>

#include <sys/resource.h>
#include "base/errors.h"
#include "base/failure.h"
#include "control/bootstrap/notice.h"

namespace roundel {
namespace {

/// A member that gets no answer in this time calls again.
constexpr Seconds kTimeForRankZeroToAnswer{10};

std::string name_ranks(std::vector<int> ranks) {
  constexpr std::size_t kMostNamed = 16;
  const std::size_t others = ranks.size() - std::min(ranks.size(), kMostNamed);
  ranks.resize(ranks.size() - others);
  return fmt::format("rank {}{}", fmt::join(ranks, ", "),
                     others > 0 ? fmt::format(" and {} more", others) : "");
}

/// A peer that leaves a socket's buffer full of these is not worth waiting for.
void tell(EncryptedSocket& member, const Notice& notice) {
  if (!member.send(encode_notice(notice), {Clock::now(), nullptr})) {
    shutdown(member.socket().get(), SHUT_RDWR);
  }
}

/// A member says nothing between its handshake and the start.
bool has_left(const EncryptedSocket& member) {
  pollfd watched{member.socket().get(), POLLIN, 0};
  return poll(&watched, 1, 0) > 0;
}

class RendezvousServer {
 public:
  RendezvousServer(const Entrance& entrance, const Key& key, int size)
      : entrance_(entrance),
        members_(size),
        has_come_(size),
        acceptor_(reactor_, std::string(kRendezvousName), key, size,
                  [this](Connection connection) { let_in(std::move(connection)); }) {}

  std::vector<EncryptedSocket> admit_all(const Deadline& deadline) && {
    if (!reactor_.run_until([this] { return have_all_come(); }, deadline)) give_up();
    tell_members({Notice::Kind::start});
    std::vector<EncryptedSocket> connections;
    for (std::optional<EncryptedSocket>& member : members_) {
      if (member) connections.push_back(std::move(*member));
    }
    return connections;
  }

 private:
  bool have_all_come() {
    entrance_.listen(acceptor_);
    bool is_complete = true;
    for (std::size_t rank = 1; rank < members_.size(); ++rank) {
      std::optional<EncryptedSocket>& member = members_[rank];
      if (member && reactor_.is_ready(member->socket(), POLLIN) && has_left(*member)) {
        member.reset();
      }
      is_complete &= member.has_value();
    }
    if (!is_complete) report_progress();
    return is_complete;
  }

  void let_in(Connection connection) {
    const Hello hello = connection.hello;
    EncryptedSocket newcomer(std::move(connection), EncryptedSocket::Side::listener);
    if (hello.size != std::ssize(members_)) {
      call_off(newcomer,
               fmt::format("the job's size (ROUNDEL_SIZE or WORLD_SIZE) is {} on rank 0, but {} on "
                           "rank {}",
                           members_.size(), hello.size, hello.rank));
    }
    std::optional<EncryptedSocket>& member = members_[hello.rank];
    if (hello.rank == 0 || (member && !has_left(*member))) {
      call_off(newcomer,
               fmt::format("two processes have ROUNDEL_RANK={0} or RANK={0}", hello.rank));
    }
    member.emplace(std::move(newcomer));
    has_come_[hello.rank] = true;
    has_news_ = true;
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

  void tell_members(const Notice& notice) {
    for (std::optional<EncryptedSocket>& member : members_) {
      if (member) tell(*member, notice);
    }
  }

  [[noreturn]] void call_off(EncryptedSocket& culprit, const std::string& reason) {
    tell(culprit, {Notice::Kind::misconfigured, reason});
    tell_members({Notice::Kind::misconfigured, reason});
    reject("{}", reason);
  }

  [[noreturn]] void give_up() {
    const std::string reason = fmt::format(
        "{} within ROUNDEL_START_TIMEOUT{}", absentees(),
        acceptor_.has_refused_a_caller() ? "; a process with another ROUNDEL_SECRET was turned away"
                                         : "");
    tell_members({Notice::Kind::gave_up, reason});
    const auto absentee = std::find_if(members_.begin() + 1, members_.end(), std::logical_not());
    throw error_of({.kind = Failure::Kind::absent,
                    .rank = static_cast<int>(absentee - members_.begin()),
                    .detail = reason});
  }

  const Entrance& entrance_;
  /// By rank.
  std::vector<std::optional<EncryptedSocket>> members_;
  std::vector<bool> has_come_;
  bool has_news_ = false;
  Clock::time_point next_report_;
  Reactor reactor_;
  Acceptor acceptor_;
};

}  // namespace

std::vector<EncryptedSocket> admit_members(const Entrance& entrance, const Key& key, int size,
                                           const Deadline& deadline) {
  if (rlimit files{};
      getrlimit(RLIMIT_NOFILE, &files) == 0 && std::cmp_less(files.rlim_cur, size)) {
    fail(ErrorCode::system, "rank 0 needs a socket for each of {} ranks; raise `ulimit -n`", size);
  }
  return RendezvousServer(entrance, key, size).admit_all(deadline);
}

Dialer::Options calling_rank_zero(RankAndSize seat, std::function<Key()> key,
                                  Seconds longest_pause) {
  return {.listener_name = std::string(kRendezvousName),
          .hello = {seat.rank, seat.size},
          .key = std::move(key),
          .answer_time = kTimeForRankZeroToAnswer,
          .longest_pause = longest_pause};
}

std::optional<EncryptedSocket> await_start(Connection connection, const Deadline& deadline) {
  EncryptedSocket socket(std::move(connection), EncryptedSocket::Side::caller);
  Deadline wait{std::min(deadline.time, after(kTimeForRankZeroToAnswer)), deadline.check_interrupt};
  std::string absentees;
  while (const auto notice = decode_notice(socket.receive(Notice::kLongest, wait).value_or(""))) {
    switch (notice->kind) {
      case Notice::Kind::start: return socket;
      case Notice::Kind::misconfigured: reject("{}", notice->text);
      case Notice::Kind::gave_up: fail(ErrorCode::peer_lost, "{}", notice->text);
      case Notice::Kind::waiting: absentees = notice->text; wait.time = deadline.time;
    }
  }
  if (!absentees.empty() && deadline.has_passed()) {
    fail(ErrorCode::peer_lost, "{} within ROUNDEL_START_TIMEOUT", absentees);
  }
  return std::nullopt;
}

}  // namespace roundel

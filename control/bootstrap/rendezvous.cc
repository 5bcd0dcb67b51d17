#include "control/bootstrap/rendezvous.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>

#include <sys/resource.h>
#include "base/errors.h"
#include "base/failure.h"
#include "control/bootstrap/rendezvous_messages.h"

namespace roundel {
namespace {

/// A rank that gets no reply within this time dials again.
constexpr Seconds kRankZeroTimeout{10};

std::string format_ranks(std::vector<int> ranks) {
  constexpr std::size_t kMaxListed = 16;
  const std::size_t others = ranks.size() - std::min(ranks.size(), kMaxListed);
  ranks.resize(ranks.size() - others);
  return fmt::format("rank {}{}", fmt::join(ranks, ", "),
                     others > 0 ? fmt::format(" and {} more", others) : "");
}

/// Never blocks. A rank that lets its socket buffer fill up is disconnected.
void notify(EncryptedSocket& member, const RendezvousStatus& status) {
  if (!member.send(encode_status(status), {Clock::now(), nullptr})) {
    shutdown(member.socket().get(), SHUT_RDWR);
  }
}

/// A rank sends nothing between its handshake and the start, so a readable socket means that it has
/// disconnected.
bool has_disconnected(const EncryptedSocket& member) {
  pollfd watched{member.socket().get(), POLLIN, 0};
  return poll(&watched, 1, 0) > 0;
}

class RendezvousServer {
 public:
  RendezvousServer(const RendezvousListener& listener, const Key& key, int size)
      : listener_(listener),
        members_(size),
        has_connected_(size),
        acceptor_(reactor_, std::string(kRendezvousName), key, size,
                  [this](Connection connection) { add_member(std::move(connection)); }) {}

  std::vector<EncryptedSocket> accept_all(const Deadline& deadline) && {
    if (!reactor_.run_until([this] { return are_all_connected(); }, deadline)) fail_on_timeout();
    notify_members({RendezvousStatus::Kind::start});
    std::vector<EncryptedSocket> connections;
    for (std::optional<EncryptedSocket>& member : members_) {
      if (member) connections.push_back(std::move(*member));
    }
    return connections;
  }

 private:
  bool are_all_connected() {
    listener_.listen(acceptor_);
    bool is_complete = true;
    for (std::size_t rank = 1; rank < members_.size(); ++rank) {
      std::optional<EncryptedSocket>& member = members_[rank];
      if (member && reactor_.is_ready(member->socket(), POLLIN) && has_disconnected(*member)) {
        member.reset();
      }
      is_complete &= member.has_value();
    }
    if (!is_complete) report_progress();
    return is_complete;
  }

  void add_member(Connection connection) {
    const Hello hello = connection.hello;
    EncryptedSocket joining(std::move(connection), EncryptedSocket::Side::server);
    if (hello.size != std::ssize(members_)) {
      reject_job(
          joining,
          fmt::format("the job's size (ROUNDEL_SIZE or WORLD_SIZE) is {} on rank 0, but {} on "
                      "rank {}",
                      members_.size(), hello.size, hello.rank));
    }
    std::optional<EncryptedSocket>& member = members_[hello.rank];
    if (hello.rank == 0 || (member && !has_disconnected(*member))) {
      reject_job(joining,
                 fmt::format("two processes have ROUNDEL_RANK={0} or RANK={0}", hello.rank));
    }
    member.emplace(std::move(joining));
    has_connected_[hello.rank] = true;
    has_changed_ = true;
  }

  /// Tells the ranks who is missing, so that one whose own timeout expires first can name them too.
  void report_progress() {
    if (!has_changed_ || Clock::now() < next_report_) return;
    notify_members({RendezvousStatus::Kind::waiting, missing_ranks()});
    has_changed_ = false;
    next_report_ = after(kMaxSleep);
  }

  std::string missing_ranks() const {
    std::vector<int> unseen;
    std::vector<int> gone;
    for (int rank = 1; rank < std::ssize(members_); ++rank) {
      if (!members_[rank]) (has_connected_[rank] ? gone : unseen).push_back(rank);
    }
    if (unseen.empty()) return format_ranks(gone) + " left, and did not come back";
    return fmt::format("{} did not start or could not reach {}", format_ranks(unseen),
                       listener_.description);
  }

  void notify_members(const RendezvousStatus& status) {
    for (std::optional<EncryptedSocket>& member : members_) {
      if (member) notify(*member, status);
    }
  }

  [[noreturn]] void reject_job(EncryptedSocket& offender, const std::string& reason) {
    notify(offender, {RendezvousStatus::Kind::misconfigured, reason});
    notify_members({RendezvousStatus::Kind::misconfigured, reason});
    reject("{}", reason);
  }

  [[noreturn]] void fail_on_timeout() {
    const std::string reason = fmt::format(
        "{} within ROUNDEL_START_TIMEOUT{}", missing_ranks(),
        acceptor_.has_rejected_client() ? "; a process with another ROUNDEL_SECRET was turned away"
                                        : "");
    notify_members({RendezvousStatus::Kind::timed_out, reason});
    const auto first_missing =
        std::find_if(members_.begin() + 1, members_.end(), std::logical_not());
    throw error_of({.kind = Failure::Kind::absent,
                    .rank = static_cast<int>(first_missing - members_.begin()),
                    .detail = reason});
  }

  const RendezvousListener& listener_;
  /// Indexed by rank.
  std::vector<std::optional<EncryptedSocket>> members_;
  std::vector<bool> has_connected_;
  bool has_changed_ = false;
  Clock::time_point next_report_;
  Reactor reactor_;
  Acceptor acceptor_;
};

}  // namespace

std::vector<EncryptedSocket> accept_ranks(const RendezvousListener& listener, const Key& key,
                                          int size, const Deadline& deadline) {
  if (rlimit files{};
      getrlimit(RLIMIT_NOFILE, &files) == 0 && std::cmp_less(files.rlim_cur, size)) {
    fail(ErrorCode::system, "rank 0 needs a socket for each of {} ranks; raise `ulimit -n`", size);
  }
  return RendezvousServer(listener, key, size).accept_all(deadline);
}

Dialer::Options rank_zero_dial_options(RankAndSize rank_and_size, std::function<Key()> key,
                                       Seconds max_backoff) {
  return {.listener_name = std::string(kRendezvousName),
          .hello = {rank_and_size.rank, rank_and_size.size},
          .key = std::move(key),
          .reply_timeout = kRankZeroTimeout,
          .max_backoff = max_backoff};
}

std::optional<EncryptedSocket> await_start(Connection connection, const Deadline& deadline) {
  EncryptedSocket socket(std::move(connection), EncryptedSocket::Side::client);
  Deadline wait{std::min(deadline.time, after(kRankZeroTimeout)), deadline.check_interrupt};
  std::string missing_ranks;
  while (const auto status =
             decode_status(socket.receive(RendezvousStatus::kMaxBytes, wait).value_or(""))) {
    switch (status->kind) {
      case RendezvousStatus::Kind::start: return socket;
      case RendezvousStatus::Kind::misconfigured: reject("{}", status->text);
      case RendezvousStatus::Kind::timed_out: fail(ErrorCode::peer_lost, "{}", status->text);
      case RendezvousStatus::Kind::waiting: missing_ranks = status->text; wait.time = deadline.time;
    }
  }
  if (!missing_ranks.empty() && deadline.has_passed()) {
    fail(ErrorCode::peer_lost, "{} within ROUNDEL_START_TIMEOUT", missing_ranks);
  }
  return std::nullopt;
}

}  // namespace roundel

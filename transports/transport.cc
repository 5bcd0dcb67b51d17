#include "transports/transport.h"

#include "base/errors.h"
#include "transports/departure.h"
#include "transports/membership.h"
#include "transports/mpi/module.h"
#include "transports/shm/shm_board.h"
#include "transports/shm/shm_channel.h"
#include "transports/stream_channel.h"

namespace roundel {
namespace {

/// A farewell must fit into a `Presence`.
constexpr std::size_t kLongestReason = 16000;

}  // namespace

Transport::Transport(Bootstrap& bootstrap, const Settings& settings, const Log& log,
                     const Patience& patience)
    : uses_mpi_(bootstrap.uses_mpi()),
      generation_(settings.generation),
      topology_(bootstrap, settings),
      has_several_hosts_(settings.transport != TransportChoice::shm &&
                         std::ssize(topology_.sharing(&Peer::host)) < topology_.size()),
      launcher_(topology_, settings.launcher),
      machine_(topology_, settings.peer_timeout, patience),
      doorbell_(machine_.presence(topology_.rank).doorbell) {
  if (settings.transport == TransportChoice::shm && !machine_.holds(topology_.everyone())) {
    reject("ROUNDEL_TRANSPORT is shm, but the ranks are on several machines");
  }
  if (!has_several_hosts_ && settings.transport <= TransportChoice::shm) {
    shm_board_ = open_shm_board(machine_);
    return;
  }
  verdicts_.resize(topology_.size());
  interconnect_ = std::make_unique<Interconnect>(bootstrap, topology_, settings, doorbell_, log,
                                                 patience, verdicts_);
}

std::string_view Transport::within_hosts() const {
  return interconnect_ && !has_several_hosts_ ? interconnect_->name_for(Flow::flat) : "shm";
}

std::string_view Transport::name_between_hosts(Flow flow) const {
  return has_several_hosts_ ? interconnect_->name_for(flow) : "";
}

std::vector<std::vector<int>> Transport::hosts_of(std::span<const int> members) const {
  if (has_several_hosts_) return topology_.by_host(members);
  return {{members.begin(), members.end()}};
}

bool Transport::shares_memory(std::span<const int> members) const {
  if (!interconnect_) return true;
  return has_several_hosts_ && members.size() > 1 && hosts_of(members).size() == 1;
}

std::unique_ptr<Channel> Transport::open(const ChannelKey& key) {
  if (shares_memory(key.members)) return open_shm_channel(machine_, key);
  std::vector<std::unique_ptr<Stream>> streams;
  streams.reserve(key.members.size());
  for (const int peer : key.members) {
    streams.push_back(peer == topology_.rank ? nullptr : connect(peer, key.tag, Flow::flat));
  }
  return open_stream_channel(std::move(streams));
}

void Transport::require_members(const ChannelKey& team, std::uint64_t round) const {
  if (!interconnect_) return;
  if (const auto absentee = interconnect_->watch().find_absentee(team, round)) {
    throw departure_error(topology_, *absentee);
  }
}

std::optional<Farewell> Transport::find_failure() const {
  const auto heard = interconnect_ ? interconnect_->watch().failure() : std::nullopt;
  return heard ? heard : machine_.failure();
}

std::optional<Error> Transport::find_death() const {
  const std::optional<Farewell> failure = find_failure();
  if (!failure || failure->reason != death_reason(topology_, failure->rank)) return std::nullopt;
  return departure_error(topology_, *failure);
}

void Transport::check_peers() {
  if (interconnect_ && !interconnect_->is_watched()) return;
  std::optional<Farewell> failure = find_failure();
  if (!failure) {
    check_job();
    return;
  }
  has_seen_death_ = failure->is_death;
  if (has_seen_death_ && uses_mpi_) load_mpi_module().note_lost_peer();
  // The launcher of an elastic job logs the fate itself, and the survivors are in a hurry.
  if (generation_ < 0 && failure->reason == death_reason(topology_, failure->rank)) {
    const std::optional<std::string> fate = launcher_.ask_fate(failure->rank);
    if (fate) failure->reason = death_reason(topology_, failure->rank, *fate);
  }
  throw departure_error(topology_, *failure);
}

HostChange Transport::check_job() const {
  return generation_ < 0 ? HostChange::none : Membership::of_this_process().check(generation_);
}

void Transport::leave(std::string_view circumstance) {
  say_farewell({.circumstance = std::string(circumstance.substr(0, kLongestReason))});
}

void Transport::leave_after(const Error& cause) {
  launcher_.report(cause);
  const bool is_stall = cause.code() == ErrorCode::stalled;
  // What is not this rank's doing is passed on as it is, so that every rank names the first cause.
  const std::string reason = is_stall || cause.code() == ErrorCode::peer_lost
                                 ? cause.what()
                                 : topology_.describe(topology_.rank) + " failed: " + cause.what();
  say_farewell({.is_death = has_seen_death_,
                .reason = reason.substr(0, kLongestReason),
                .is_stall = is_stall});
}

void Transport::say_farewell(Farewell farewell) {
  farewell.rank = topology_.rank;
  farewell.attendance = attendance_;
  // The watch first, since it passes on the farewells that came before this one.
  if (interconnect_) interconnect_->watch().leave(farewell);
  machine_.leave(std::move(farewell));
}

}  // namespace roundel

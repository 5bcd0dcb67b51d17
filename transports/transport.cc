#include "transports/transport.h"

#include "base/errors.h"
#include "transports/departure.h"
#include "transports/mpi/module.h"
#include "transports/shm/shm_channel.h"
#include "transports/stream_channel.h"

namespace roundel {

Transport::Transport(Bootstrap& bootstrap, const Settings& settings, const Log& log,
                     const Patience& patience)
    : uses_mpi_(bootstrap.uses_mpi()),
      topology_(bootstrap, settings),
      has_several_hosts_(settings.transport != TransportChoice::shm &&
                         std::ssize(topology_.sharing(&Peer::host)) < topology_.size()),
      machine_(topology_, patience),
      doorbell_(machine_.presence(topology_.rank).doorbell) {
  if (settings.transport == TransportChoice::shm && !machine_.holds(topology_.everyone())) {
    reject("ROUNDEL_TRANSPORT is shm, but the ranks are on several machines");
  }
  if (!has_several_hosts_ && settings.transport <= TransportChoice::shm) return;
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
  if (const std::optional<int> absentee = interconnect_->watch().find_absentee(team, round)) {
    throw departure_error(topology_, *absentee, "");
  }
}

void Transport::check_peers() {
  std::optional<Farewell> failure;
  if (interconnect_) failure = interconnect_->watch().failure();
  if (!failure) {
    machine_.check_failures();
    const std::optional<int> dead = machine_.find_dead();
    if (!dead) return;
    failure = Farewell{*dead, true, death_reason(topology_, *dead)};
  }
  has_seen_death_ = failure->is_death;
  if (has_seen_death_ && uses_mpi_) load_mpi_module().note_lost_peer();
  throw departure_error(topology_, failure->rank, failure->reason);
}

void Transport::leave(const std::optional<Error>& cause) {
  std::string reason;
  // A lost peer is passed on as it is, so that every rank names the first cause.
  if (cause && cause->code() != ErrorCode::peer_lost)
    reason = topology_.describe(topology_.rank) + " failed: ";
  if (cause) reason += cause->what();
  // The watch first, since it passes on the farewells that came before this one.
  if (interconnect_)
    interconnect_->watch().leave({topology_.rank, has_seen_death_, reason, attendance_});
  machine_.leave(reason);
}

}  // namespace roundel

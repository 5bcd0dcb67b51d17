#include "transports/transport.h"

#include "base/errors.h"
#include "transports/mpi/module.h"
#include "transports/shm/shm_channel.h"

namespace roundel {

Transport::Transport(Bootstrap& bootstrap, const Settings& settings, const Patience& patience)
    : choice_(settings.transport),
      uses_mpi_(bootstrap.uses_mpi()),
      topology_(bootstrap, settings),
      machine_(topology_, patience),
      doorbell_(machine_.presence(topology_.rank).doorbell) {
  if (shares_memory({.members = topology_.everyone()})) return;
  if (choice_ == TransportChoice::shm) {
    reject("ROUNDEL_TRANSPORT is shm, but the ranks are on several machines");
  }
  messenger_.emplace(topology_, bootstrap.open_link());
}

bool Transport::shares_memory(const ChannelKey& key) const {
  return choice_ != TransportChoice::mpi && machine_.holds(key.members);
}

std::unique_ptr<Channel> Transport::open(const ChannelKey& key) {
  return shares_memory(key) ? open_shm_channel(machine_, key) : messenger_.value().open(key);
}

void Transport::check_peers() {
  machine_.check_failures();
  if (const std::optional<int> dead = machine_.find_dead()) {
    if (uses_mpi_) load_mpi_module().note_lost_peer();
    fail(ErrorCode::peer_lost, "{} died: it crashed, was killed, or ended without shutting down",
         topology_.describe(*dead));
  }
  if (messenger_) messenger_->check_peers();
}

void Transport::leave(const std::optional<Error>& cause) {
  std::string reason;
  // A lost peer is passed on as it is, so that every rank names the first cause.
  if (cause && cause->code() != ErrorCode::peer_lost)
    reason = topology_.describe(topology_.rank) + " failed: ";
  if (cause) reason += cause->what();
  machine_.leave(reason);
  try {
    if (messenger_) messenger_->leave(reason);
  } catch (const Error&) {
    // The process will exit unfinalized, which ends the job.
    if (uses_mpi_) load_mpi_module().note_lost_peer();
  }
}

}  // namespace roundel

#include "transports/interconnect.h"

#include "base/errors.h"
#include "transports/agreement.h"
#include "transports/verbs/startup.h"

namespace roundel {

// By default, MPI negotiates where it can. Data goes through it only on RDMA hardware, for which
// its owners have tuned it: on Ethernet, the TCP fabric copies less and can sleep.
Interconnect::Interconnect(Bootstrap& bootstrap, const Topology& topology, const Settings& settings,
                           Doorbell& doorbell, const Log& log, const Patience& patience,
                           std::vector<std::vector<std::string>>& verdicts)
    : tcp_(bootstrap, topology, settings, doorbell, patience, verdicts),
      is_watched_(bootstrap.needs_watch()),
      waker_(doorbell) {
  const TransportChoice wish = settings.transport;
  if (wish == TransportChoice::tcp) return;
  const Agreement mpi = try_on_all(bootstrap, topology, [&] {
    bootstrap.require_fabric();
    return "";
  });
  if (wish == TransportChoice::mpi && mpi.problem) {
    fail(mpi.problem->code(), "ROUNDEL_TRANSPORT is mpi, but {}", mpi.problem->what());
  }

  const bool is_free = wish == TransportChoice::automatic;
  const RdmaCensus rdma = is_free ? take_rdma_census(bootstrap, topology) : RdmaCensus{};
  const bool has_mpi = wish != TransportChoice::verbs && !mpi.problem;
  if (wish == TransportChoice::verbs || (!has_mpi && rdma.any_has_device)) {
    try {
      verbs_ = start_verbs(bootstrap, topology, settings, tcp_.fabric(), patience, verdicts);
      data_ = verbs_.get();
    } catch (const Error& error) {
      if (!is_free) fail(error.code(), "ROUNDEL_TRANSPORT is verbs, but {}", error.what());
      if (topology.rank != 0) return;
      log(LogLevel::warning, "using TCP, since RDMA cannot start: {}", error.what());
    }
  }
  if (!has_mpi) return;
  mpi_ = bootstrap.open_fabric();
  if (!is_free || rdma.all_have_active_port) data_ = mpi_.get();
}

Fabric& Interconnect::fabric_for(Flow flow) {
  return flow == Flow::negotiation && mpi_ ? *mpi_ : *data_;
}

std::string_view Interconnect::name_for(Flow flow) const {
  if (mpi_ && (flow == Flow::negotiation || data_ == mpi_.get())) return "mpi";
  return verbs_ ? "verbs" : "tcp";
}

std::unique_ptr<Stream> Interconnect::connect(int peer, int team_tag, Flow flow) {
  if (is_watched_) watch().follow(peer);
  return fabric_for(flow).open(peer, (team_tag * kFlows) + static_cast<int>(flow));
}

bool Interconnect::prepare_to_sleep() {
  watched_.clear();
  bool will_ring = true;
  // Verbs first: it may leave a wait on the TCP stream that carries its addresses.
  for (Fabric* fabric : {verbs_.get(), mpi_.get(), &tcp_.fabric()}) {
    if (fabric != nullptr) will_ring &= fabric->prepare_to_sleep(watched_);
  }
  waker_.ring_for(watched_);
  return will_ring;
}

}  // namespace roundel

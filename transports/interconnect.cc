#include "transports/interconnect.h"

#include "base/errors.h"
#include "transports/agreement.h"
#include "transports/fabric_choice.h"
#include "transports/mpi/module.h"

namespace roundel {

Interconnect::Interconnect(Bootstrap& bootstrap, const Topology& topology, const Settings& settings,
                           Fabric& tcp, Doorbell& doorbell, const Log& log,
                           const Patience& patience)
    : tcp_(tcp), verdicts_(topology.size()), waker_(doorbell) {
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
  const bool has_mpi = wish != TransportChoice::verbs && !mpi.problem;
  if (wish == TransportChoice::verbs || (is_free && is_verbs_worth_trying(bootstrap, topology))) {
    try {
      verbs_ = start_verbs(bootstrap, topology, settings, tcp_, patience, verdicts_);
      data_ = verbs_.fabric.get();
    } catch (const Error& error) {
      if (!is_free) fail(error.code(), "ROUNDEL_TRANSPORT is verbs, but {}", error.what());
      // MPI drives some devices that the verbs module cannot.
      if (topology.rank == 0) {
        log(has_mpi ? LogLevel::info : LogLevel::warning, "using {}, since RDMA cannot start: {}",
            has_mpi ? "MPI or TCP" : "TCP", error.what());
      }
    }
  }
  if (has_mpi) mpi_ = bootstrap.open_fabric();
  if (wish == TransportChoice::mpi) data_ = mpi_.get();
  if (is_free && (mpi_ || verbs_.fabric)) choose_fastest(bootstrap, topology, log, patience);
}

// Verbs leaves the most CPU time to the program. MPI leaves the least: it copies every byte twice,
// and a rank that waits for it must poll.
void Interconnect::choose_fastest(Bootstrap& bootstrap, const Topology& topology, const Log& log,
                                  const Patience& patience) {
  std::vector<FabricCandidate> candidates{{"tcp", &tcp_, 1.25}};
  if (verbs_.fabric) candidates.push_back({"verbs", verbs_.fabric.get(), 1});
  if (mpi_) candidates.push_back({"mpi", mpi_.get(), 2});
  measure_fabrics(bootstrap, topology, candidates, patience);
  data_ = fastest_of(candidates).fabric;
  measured_speeds_ = describe_speeds(candidates);
  for (const FabricCandidate& candidate : candidates) {
    if (!candidate.problem) continue;
    if (topology.rank == 0) {
      log(LogLevel::warning, "not using {}: {}", candidate.name, candidate.problem->what());
    }
    if (candidate.fabric == verbs_.fabric.get()) remember_failed_verbs_trial();
    if (candidate.fabric != mpi_.get()) continue;
    // Its messages may never be delivered, so neither this fabric nor MPI must wait for them.
    if (bootstrap.uses_mpi()) load_mpi_module().note_lost_peer();
    mpi_.reset();
  }
}

Fabric* Interconnect::fabric_for(Flow flow) const {
  const bool negotiates_by_mpi = mpi_ && data_ != verbs_.fabric.get();
  return flow == Flow::negotiation && negotiates_by_mpi ? mpi_.get() : data_;
}

std::string_view Interconnect::name_for(Flow flow) const {
  const Fabric* fabric = fabric_for(flow);
  if (fabric == &tcp_) return "tcp";
  return fabric == mpi_.get() ? "mpi" : "verbs";
}

std::unique_ptr<Stream> Interconnect::connect(int peer, int team_tag, Flow flow) {
  Fabric* fabric = fabric_for(flow);
  if (fabric == verbs_.fabric.get() && !verbs_.reaches[peer]) fabric = &tcp_;
  return fabric->open(peer, (team_tag * kFlows) + static_cast<int>(flow));
}

bool Interconnect::prepare_to_sleep() {
  watched_.clear();
  bool will_ring = true;
  // Verbs first: it may leave a wait on the TCP stream that carries its addresses.
  for (Fabric* fabric : {verbs_.fabric.get(), mpi_.get(), &tcp_}) {
    if (fabric != nullptr) will_ring &= fabric->prepare_to_sleep(watched_);
  }
  waker_.ring_for(watched_);
  return will_ring;
}

}  // namespace roundel

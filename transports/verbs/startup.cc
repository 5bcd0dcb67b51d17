#include "transports/verbs/startup.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <thread>

#include "base/errors.h"
#include "base/wire.h"
#include "transports/agreement.h"
#include "transports/channel.h"
#include "transports/hardware/nics.h"
#include "transports/transfer.h"
#include "transports/verbs/module.h"

namespace roundel {
namespace {

constexpr int kSidebandTag = Fabric::kTagLimit - 1;
constexpr int kTrialTag = Fabric::kTagLimit - 2;
constexpr Seconds kTrialTime{15};

/// "active", "down", or empty without a device.
std::string best_port_state() {
  using Folder = std::filesystem::directory_iterator;
  constexpr int kActive = 4;  // IBV_PORT_ACTIVE
  std::string best;
  std::error_code absent;
  for (const auto& device : Folder("/sys/class/infiniband", absent)) {
    for (const auto& port : Folder(device.path() / "ports", absent)) {
      int state = 0;
      std::ifstream(port.path() / "state") >> state;
      if (state == kActive) return "active";
      best = "down";
    }
  }
  return best;
}

/// A port can be active and yet lead nowhere, so each rank trades a byte with its two neighbours.
void try_out(Fabric& verbs, const Topology& topology, const Patience& patience) {
  const bool is_one_host = std::ssize(topology.sharing(&Peer::host)) == topology.size();
  const std::vector<int> ring =
      is_one_host ? topology.everyone() : topology.sharing(&Peer::local_rank);
  const std::size_t place = index_of(ring, topology.rank);
  std::map<int, std::unique_ptr<Stream>> streams;
  std::vector<std::pair<int, Transfer>> transfers;
  char byte = 0;
  for (const std::size_t next : {place + 1, place + ring.size() - 1}) {
    const int peer = ring[next % ring.size()];
    if (peer == topology.rank || streams.contains(peer)) continue;
    Stream& stream = *(streams[peer] = verbs.open(peer, kTrialTag));
    for (const auto direction : {Transfer::Direction::out, Transfer::Direction::in}) {
      transfers.emplace_back(peer, Transfer(stream, direction).add(&byte, 1));
    }
  }
  const Patience trial{std::min(patience.deadline, after(kTrialTime)), patience.check_interrupt};
  while (true) {
    std::optional<int> late;
    for (auto& [peer, transfer] : transfers) {
      if (!transfer.finish() || !streams[peer]->is_flushed()) late = peer;
    }
    if (!late) return;
    if (trial.exhausted()) {
      fail(ErrorCode::system,
           "nothing gets through to {}; check that both ports are on one fabric, or choose others "
           "with ROUNDEL_RDMA_DEVICE and ROUNDEL_RDMA_GID_INDEX",
           topology.describe(*late));
    }
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

}  // namespace

RdmaCensus take_rdma_census(Bootstrap& bootstrap, const Topology& topology) {
  const std::vector<std::string> states =
      try_on_all(bootstrap, topology, best_port_state).require();
  return {std::ranges::count(states, "") < std::ssize(states),
          std::ranges::count(states, "active") == std::ssize(states)};
}

std::unique_ptr<Fabric> start_verbs(Bootstrap& bootstrap, const Topology& topology,
                                    const Settings& settings, Fabric& sideband,
                                    const Patience& patience,
                                    std::vector<std::vector<std::string>>& verdicts) {
  std::unique_ptr<Fabric> verbs;
  std::vector<std::string> ports;
  const Agreement opened = try_on_all(bootstrap, topology, [&] {
    const auto hosts = static_cast<int>(topology.by_host(topology.everyone()).size());
    const VerbsOptions options{.rank = topology.rank,
                               .local_rank = topology.self().local_rank,
                               .device = settings.rdma_device,
                               .gid_index = static_cast<int>(settings.rdma_gid_index),
                               .distances = nic_distances(),
                               .sideband = &sideband,
                               .sideband_tag = kSidebandTag,
                               .expected_peers = (hosts > 1 ? hosts : topology.size()) - 1};
    verbs = load_verbs_module().open(options, ports);
    return "";
  });
  Writer own;
  for (const std::string& port : ports) own.put_text(port);
  const std::vector<std::string> all = bootstrap.allgather(own.bytes());
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    for (Reader reader(all[rank]); !reader.done();) verdicts[rank].emplace_back(reader.get_text());
  }
  opened.require();
  try_on_all(bootstrap, topology, [&] {
    try_out(*verbs, topology, patience);
    return "";
  }).require();
  return verbs;
}

}  // namespace roundel

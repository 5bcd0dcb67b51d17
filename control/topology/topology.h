#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/settings/settings.h"
#include "control/bootstrap/bootstrap.h"
#include "control/connect/crypto.h"
#include "control/topology/cpus.h"
#include "roundel/error.h"

namespace roundel {

struct Peer {
  std::string hostname;
  int pid = 0;
  /// Ranks of one machine can share memory. Machines and hosts are numbered by their first rank.
  int machine = 0;
  /// The same grouping as `machine`, unless ROUNDEL_HOST_ID divides it.
  int host = 0;
  int local_rank = 0;
  /// Where it may run, after any binding.
  CpuSet cpus{};
  /// Why ROUNDEL_BIND did not give it cores of its own, or empty.
  std::string binding_caveat{};
};

/// Who is where.
struct Topology {
  /// Exchanges every rank's whereabouts, and binds this one if ROUNDEL_BIND says so.
  Topology(Bootstrap& bootstrap, const Settings& settings);

  int size() const { return static_cast<int>(peers.size()); }
  const Peer& self() const { return peers[rank]; }
  std::vector<int> everyone() const;
  /// The ranks that share the given property with this one.
  std::vector<int> sharing(int Peer::* property) const;
  /// `members`, grouped by host.
  std::vector<std::vector<int>> by_host(std::span<const int> members) const;
  /// Such as "rank 3 (node2, pid 4711)".
  std::string describe(int peer) const;
  /// With the rank's host and process filled in.
  Failure failure_of(int peer, Failure::Kind kind, std::string detail = "") const;

  int rank;
  std::vector<Peer> peers;
  /// Whether this machine's ranks outnumber the cores that they may use.
  bool crowded = false;
  /// Random, and the same on all ranks. It names the job's sockets.
  std::string job_id;
  /// What users call the job.
  std::string name;
  /// Known only to the job's ranks.
  Key key;
};

}  // namespace roundel

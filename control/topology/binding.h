// ROUNDEL_BIND=cores: the ranks of a machine divide its cores among themselves.
#pragma once

#include <span>
#include <string>

#include "control/topology/hardware.h"

namespace roundel {

/// What a rank brings to the division.
struct CpuClaim {
  CpuSet cpus;
  /// The same for ranks that are threads of one process.
  std::string process;
};

struct CpuShare {
  CpuSet cpus;
  /// Why this is not a set of whole cores that Roundel chose for this rank alone. Else empty.
  std::string caveat{};
};

/// The CPUs that this process had before Roundel bound it, so a second `init` divides the same.
CpuClaim own_cpu_claim();

/// The share of rank `own` among the ranks of its machine. Each can work out its own alone.
CpuShare cpu_share(const Hardware& hardware, std::span<const CpuClaim> claims, int own);

/// Confines every thread of this process to that share, for good. Returns the caveat.
std::string bind_to_share(std::span<const CpuClaim> claims, int own);

}  // namespace roundel

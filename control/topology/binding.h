// ROUNDEL_BIND=cores: the ranks of a machine divide its cores among themselves.
#pragma once

#include <span>
#include <string>

#include "control/topology/hardware.h"

namespace roundel {

/// The CPUs that a rank may use before binding.
struct CpuClaim {
  CpuSet cpus;
  /// Identifies the process. It is equal for ranks that are threads of one process.
  std::string process;
};

/// The CPUs that a rank is bound to.
struct CpuShare {
  CpuSet cpus;
  /// Why the rank did not get whole cores of its own. Empty if it did.
  std::string caveat{};
};

/// Uses the affinity from before Roundel bound this process, so that a second `init` gives the same
/// result.
CpuClaim own_cpu_claim();

/// The share of the rank at index `own` among its machine's ranks. It needs no communication.
CpuShare cpu_share(const Hardware& hardware, std::span<const CpuClaim> claims, int own);

/// Permanently binds every thread of this process to its share. Returns the caveat.
std::string bind_to_share(std::span<const CpuClaim> claims, int own);

}  // namespace roundel

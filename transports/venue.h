// Where the ranks meet that srun, torchrun or a cluster's operator started without MPI.
#pragma once

#include <string>
#include <string_view>

#include "transports/greeting.h"

namespace roundel {

struct Venue {
  Seat seat;
  /// No other job of the user that runs at the same time has it.
  std::string job;
  /// Of rank 0.
  std::string host;
  /// Where rank 0 listens unless ROUNDEL_PORTS is set.
  int port = 0;
  bool is_one_host = false;
  /// Whether a file in the user's home may stand in for a secret that was not given.
  bool may_use_home = false;
};

/// From RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, which torchrun sets and pods are given.
Seat torch_seat();
Venue torch_venue();

Seat slurm_seat();
Venue slurm_venue();
/// "gpu07" for "gpu[07-09,12],login1".
std::string first_slurm_node(std::string_view nodes);

}  // namespace roundel

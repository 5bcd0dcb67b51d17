// Where the ranks meet that srun, torchrun or a cluster's operator started without MPI.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "control/bootstrap/admission.h"

namespace roundel {

struct RendezvousParameters {
  RankAndSize seat;
  /// No other job of the user that runs at the same time has it.
  std::string job;
  /// Rank 0 is on one of them.
  std::vector<std::string> hosts;
  /// Where rank 0 listens unless ROUNDEL_PORTS is set.
  int port = 0;
  bool is_one_host = false;
  /// Whether a file in the user's home may stand in for a secret that was not given.
  bool may_use_home = false;
};

/// From RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, which torchrun sets and pods are given.
RankAndSize torch_rank();
RendezvousParameters torch_rendezvous();

RankAndSize slurm_rank();
RendezvousParameters slurm_rendezvous();
/// After `srun -n 8 --pty bash`, a program that the user starts there has no other ranks.
bool is_in_interactive_slurm_shell();
/// The first `most` names in a list such as "gpu[07-09,12],rack[1-2]n1".
std::vector<std::string> slurm_nodes(std::string_view list, std::size_t most);

}  // namespace roundel

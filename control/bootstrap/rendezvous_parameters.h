// Derives the rendezvous from the environment of a job that srun, torchrun or a Kubernetes operator
// started without MPI.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "control/bootstrap/rendezvous.h"

namespace roundel {

struct RendezvousParameters {
  RankAndSize rank_and_size;
  /// A name that is unique among the user's running jobs.
  std::string job;
  /// Rank 0 runs on one of these.
  std::vector<std::string> hosts;
  /// The port on which rank 0 listens, unless ROUNDEL_PORTS is set.
  int port = 0;
  bool is_one_host = false;
  /// Whether ~/.roundel-secret may be used if no secret was given.
  bool may_use_home = false;
};

/// These read RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, which torchrun and operators set.
RankAndSize torch_rank();
RendezvousParameters torch_rendezvous();

RankAndSize slurm_rank();
RendezvousParameters slurm_rendezvous();
/// True inside `srun -n 8 --pty bash`, where a program that the user starts runs as a single rank.
bool is_in_interactive_slurm_shell();
/// Expands a node list such as "gpu[07-09,12],rack[1-2]n1" into at most `limit` names.
std::vector<std::string> slurm_nodes(std::string_view list, std::size_t limit);

}  // namespace roundel

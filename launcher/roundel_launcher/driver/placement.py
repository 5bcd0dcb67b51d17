"""Each rank's variables in a generation, as Roundel, Horovod and torchrun name them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from roundel_launcher.common.hosts import Host


@dataclass(frozen=True)
class Placement:
    ranks: Mapping[Host, list[int]]
    sets_torchrun_variables: bool = True

    def variables(
        self, host: Host, master_ip: str, store_port: int, has_mpi: bool
    ) -> list[dict[str, str]]:
        """For each rank of `host`. `master_ip` and `store_port` are those of rank 0's host."""
        size, result = sum(map(len, self.ranks.values())), []
        for local_rank, rank in enumerate(self.ranks[host]):
            variables: dict[str, object] = {}
            if not has_mpi:
                cross_hosts = [other for other, own in self.ranks.items() if local_rank < len(own)]
                variables |= {
                    "ROUNDEL_RANK": rank,
                    "HOROVOD_RANK": rank,
                    "HOROVOD_SIZE": size,
                    "HOROVOD_LOCAL_RANK": local_rank,
                    "HOROVOD_LOCAL_SIZE": len(self.ranks[host]),
                    "HOROVOD_CROSS_RANK": cross_hosts.index(host),
                    "HOROVOD_CROSS_SIZE": len(cross_hosts),
                    "HOROVOD_HOSTNAME": host.name,
                    "HOROVOD_GLOO_RENDEZVOUS_ADDR": master_ip,
                    "HOROVOD_CONTROLLER": "gloo",
                    "HOROVOD_CPU_OPERATIONS": "gloo",
                }
            if self.sets_torchrun_variables:
                variables |= {
                    "RANK": rank,
                    "WORLD_SIZE": size,
                    "LOCAL_RANK": local_rank,
                    "LOCAL_WORLD_SIZE": len(self.ranks[host]),
                    "GROUP_RANK": list(self.ranks).index(host),
                    "MASTER_ADDR": master_ip,
                    "MASTER_PORT": os.environ.get("MASTER_PORT") or store_port,
                }
            result.append({name: str(value) for name, value in variables.items()})
        return result

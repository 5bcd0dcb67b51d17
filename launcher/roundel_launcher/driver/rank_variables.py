"""Tells each rank its place in the job, in the variables that other libraries read."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from roundel_launcher.common.hosts import Host


@dataclass(frozen=True)
class Seating:
    places: Mapping[Host, list[int]]
    # A program written for Horovod may take torchrun's variables for a sign of torchrun.
    is_for_torch: bool = True

    def variables(
        self, host: Host, first_ip: str, store_port: int, has_mpi: bool
    ) -> list[dict[str, str]]:
        """For each rank of `host`. `store_port` is free on the first host, which has `first_ip`."""
        seats = []
        for local_rank in range(len(self.places[host])):
            seat = {} if has_mpi else self._as_horovod(host, local_rank, first_ip)
            if self.is_for_torch:
                seat |= self._as_torchrun(host, local_rank)
                seat["MASTER_ADDR"] = first_ip
                seat["MASTER_PORT"] = os.environ.get("MASTER_PORT") or store_port
            seats.append({name: str(value) for name, value in seat.items()})
        return seats

    def _as_torchrun(self, host: Host, local_rank: int) -> dict[str, object]:
        return {
            "RANK": self.places[host][local_rank],
            "WORLD_SIZE": self.size(),
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": len(self.places[host]),
            "GROUP_RANK": list(self.places).index(host),
        }

    def _as_horovod(self, host: Host, local_rank: int, first_ip: str) -> dict[str, object]:
        across = [other for other, ranks in self.places.items() if local_rank < len(ranks)]
        return {
            "HOROVOD_RANK": self.places[host][local_rank],
            "HOROVOD_SIZE": self.size(),
            "HOROVOD_LOCAL_RANK": local_rank,
            "HOROVOD_LOCAL_SIZE": len(self.places[host]),
            "HOROVOD_CROSS_RANK": across.index(host),
            "HOROVOD_CROSS_SIZE": len(across),
            "HOROVOD_HOSTNAME": host.name,
            "HOROVOD_GLOO_RENDEZVOUS_ADDR": first_ip,
            "HOROVOD_CONTROLLER": "gloo",
            "HOROVOD_CPU_OPERATIONS": "gloo",
        }

    def size(self) -> int:
        return sum(map(len, self.places.values()))

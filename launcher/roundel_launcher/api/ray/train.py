"""A backend for Ray Train, which starts and restarts the ranks itself. They only need to meet."""

import contextlib
import os
import secrets
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig

from roundel._runtime import exceptions, lifecycle
from roundel_launcher.agent import probe
from roundel_launcher.common import environment, hosts
from roundel_launcher.common.interfaces import LOOPBACK, iface, own_addresses, preference
from roundel_launcher.driver.placement import Placement
from roundel_launcher.network import routes

# In rank 0's worker: keeps the kernel from handing out the port of the rendezvous.
_reservation: socket.socket | None = None


@dataclass
class RoundelConfig(BackendConfig):  # type: ignore[misc]
    """The `backend_config` of a `DataParallelTrainer` whose function calls Roundel's `init`."""

    @property
    def backend_cls(self) -> type:
        return _RoundelBackend

    @property
    def train_func_context(self) -> Any:
        return _leaving_job


class _RoundelBackend(Backend):  # type: ignore[misc]
    share_cuda_visible_devices = True

    def on_training_start(self, worker_group: Any, backend_config: RoundelConfig) -> None:
        workers = worker_group.execute(_describe)
        ranks: dict[hosts.Host, list[int]] = {}
        for rank, node_id, _ in sorted(workers):
            ranks.setdefault(hosts.Host(node_id), []).append(rank)
        first = workers.index(min(workers))
        url = worker_group.execute_single(first, _reserve_rendezvous) if len(ranks) > 1 else ""
        shared = environment.rendezvous(len(workers), url) | {"ROUNDEL_JOB": secrets.token_hex(4)}
        placement = Placement(ranks, sets_torchrun_variables=False)
        by_rank: dict[int, dict[str, str]] = {}
        master = workers[first][2] if url else LOOPBACK
        for host, own in ranks.items():
            by_rank |= dict(zip(own, placement.variables(host, master, 0, False), strict=True))
        worker_group.execute(_set_variables, shared, by_rank)


def _describe() -> tuple[int, str, str]:
    rank = ray.train.get_context().get_world_rank()
    return rank, ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()


def _reserve_rendezvous() -> str:
    """At the address by which Ray knows this node, unless ROUNDEL_IFACE names others."""
    global _reservation
    _reservation = probe.reserve(range(*probe.allowed_ports()))
    port = _reservation.getsockname()[1]
    if iface() and (allowed := [a for a in own_addresses() if preference(a, iface()) is not None]):
        return routes.rendezvous_url(allowed, port)
    ip = ray.util.get_node_ip_address()
    return f"tcp://[{ip}]:{port}" if ":" in ip else f"tcp://{ip}:{port}"


def _set_variables(shared: dict[str, str], by_rank: dict[int, dict[str, str]]) -> None:
    os.environ.update(shared | by_rank[ray.train.get_context().get_world_rank()])
    os.environ["HOROVOD_HOSTNAME"] = socket.gethostname()


@contextlib.contextmanager
def _leaving_job() -> Iterator[None]:
    """The worker's process outlives the function, so its exit would not tell the other ranks."""
    try:
        yield
    except BaseException as error:
        exceptions.abort_because_of(error)
        raise
    finally:
        lifecycle.shutdown()

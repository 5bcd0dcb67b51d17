"""Starts the runtime for torch.distributed, through the launcher or through PyTorch's store."""

import datetime
import json
import os
import secrets
import socket
from pathlib import Path
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.constants import default_pg_timeout

from roundel import _core, _store
from roundel._runtime import lifecycle

# The variables in which the launchers that Roundel knows give the job's size.
_SIZE_VARIABLES = ("ROUNDEL_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def start_runtime(store: Store, timeout: datetime.timedelta, rank: int, size: int) -> None:
    """Start it unless it is running, and check that its ranks are PyTorch's."""
    if not _core.is_initialized():
        settings = _start_timeout(timeout)
        if not has_launcher(size):
            settings |= _rendezvous_settings(store, rank, size, settings)
        lifecycle.init_for_c10d(settings)
    if (_core.rank(), _core.size()) != (rank, size):
        raise ValueError(
            f"this process is rank {rank} of {size} for torch.distributed, "
            f"but rank {_core.rank()} of {_core.size()} for Roundel"
        )


def restart_runtime(store: Store, timeout: datetime.timedelta, rank: int, size: int) -> None:
    """Replace it with one that has other ranks, of which the launcher knows nothing."""
    settings = _start_timeout(timeout)
    lifecycle.restart(settings | _rendezvous_settings(store, rank, size, settings))


def _start_timeout(timeout: datetime.timedelta) -> dict[str, str]:
    """A timeout that the program sets for the group also limits the rendezvous."""
    if timeout == default_pg_timeout or os.environ.get("ROUNDEL_START_TIMEOUT"):
        return {}
    return {"ROUNDEL_START_TIMEOUT": f"{min(max(timeout.total_seconds(), 0.1), 1e6):f}"}


def has_launcher(size: int) -> bool:
    """Whether these same ranks were started by a launcher that gives Roundel a rendezvous."""
    variables: tuple[str, ...] = _SIZE_VARIABLES
    if "TORCHELASTIC_RUN_ID" in os.environ or "ROUNDEL_RENDEZVOUS" in os.environ:
        variables = ("ROUNDEL_SIZE", "WORLD_SIZE")
    return any(os.environ.get(variable) == str(size) for variable in variables)


def _rendezvous_settings(
    store: Store, rank: int, size: int, limits: dict[str, str]
) -> dict[str, str]:
    """Return the rendezvous settings for ranks that share only PyTorch's store."""
    # A store may outlive its group, and still hold the keys of the previous rendezvous.
    store = PrefixStore(f"roundel/{store.add(f'roundel/rendezvous/{rank}', 1)}", store)
    store.set(f"machine/{rank}", _this_machine())
    if rank == 0:
        is_one_machine = len({store.get(f"machine/{other}") for other in range(size)}) == 1
        store.set("address", secrets.token_hex(16) if is_one_machine else _choose_port())
    address = bytes(store.get("address")).decode()
    is_tcp = address.startswith(":")
    if is_tcp:
        # Rank 0 listens on all addresses, even if the store's host is "localhost".
        address = f"tcp://{'0.0.0.0,' * (rank == 0)}{_addresses_of_rank_0(store)}{address}"
    settings = {"ROUNDEL_RANK": str(rank), "ROUNDEL_SIZE": str(size), "ROUNDEL_RENDEZVOUS": address}
    if not _store.has_user_secret():
        # A local socket accepts only the same user, so it needs no protected secret.
        rendezvous = _store.StoreRendezvous(store, rank, size, limits.get("ROUNDEL_START_TIMEOUT"))
        settings["ROUNDEL_SECRET"] = rendezvous.secret() if is_tcp else address
    return settings


def _this_machine() -> str:
    """Return the host's name, boot id and network namespace, which tell if a local socket works."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return json.dumps([socket.gethostname(), boot, os.readlink("/proc/self/ns/net")])


def _choose_port() -> str:
    first_allowed = os.environ.get("ROUNDEL_PORTS", "").replace(":", "-").split("-")[0].strip()
    return f":{first_allowed if first_allowed.strip('0') else _store.free_port()}"


def _addresses_of_rank_0(store: Any) -> str:
    """Rank 0 is usually on the store's host, whose address may work where its hostname does not."""
    name = json.loads(store.get("machine/0"))[0]
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    hosts = dict.fromkeys([getattr(store, "host", name), name])
    return ",".join(f"[{host}]" if ":" in host else host for host in hosts)

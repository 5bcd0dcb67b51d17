"""Creates groups. The default group starts the runtime, and every other opens a process set."""

import datetime
import itertools
import json
import os
import secrets
import socket
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.constants import default_pg_timeout

from roundel import _core, _store
from roundel._runtime import lifecycle
from roundel.torch.distributed import _calls as calls
from roundel.torch.distributed._group_ranks import GroupRanks
from roundel.torch.distributed._operations import run, unfinished
from roundel.torch.distributed._process_group import ProcessGroupRoundel

_WORLD = 0
# The variables in which the launchers that Roundel knows give the job's size.
_SIZE_VARIABLES = ("ROUNDEL_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_group_counter = itertools.count()


def create_group(options: Any, _backend_options: Any) -> ProcessGroupRoundel:
    """PyTorch calls it on the members only. For the default group, the list of ranks is empty."""
    rank, size = options.group_rank, options.group_size
    ranks = options.global_ranks_in_group
    if not ranks:
        _shutdown_runtime()  # Older PyTorch releases do not call `shutdown` on a group.
        _init_runtime(options, rank, size)
        group = GroupRanks(range(size), rank)
        return ProcessGroupRoundel(
            group, _WORLD, options.timeout, options.group_id, on_shutdown=_shutdown_runtime
        )
    if not _core.is_initialized() and len(ranks) < dist.get_world_size():
        raise ValueError(
            "beside another default backend, Roundel's first group must have all ranks; "
            "make one with new_group(backend='roundel'), or call roundel.torch.init()"
        )
    _init_runtime(options, dist.get_rank(), dist.get_world_size())
    group = GroupRanks(ranks, rank)
    number = _agree_on_number(group, options.timeout.total_seconds())
    return ProcessGroupRoundel(
        group, _core.open_process_set(number, ranks), options.timeout, options.group_id
    )


def _init_runtime(options: Any, rank: int, size: int) -> None:
    if not _core.is_initialized():
        settings = _start_timeout(options.timeout)
        if not _has_launcher(size):
            timeout = settings.get("ROUNDEL_START_TIMEOUT")
            settings |= _rendezvous_settings(options.store, rank, size, timeout)
        lifecycle.init_for_c10d(settings)
    if (_core.rank(), _core.size()) != (rank, size):
        raise ValueError(
            f"this process is rank {rank} of {size} for torch.distributed, "
            f"but rank {_core.rank()} of {_core.size()} for Roundel"
        )


def _start_timeout(timeout: datetime.timedelta) -> dict[str, str]:
    """A timeout that the program sets for the group also limits the rendezvous."""
    if timeout == default_pg_timeout or os.environ.get("ROUNDEL_START_TIMEOUT"):
        return {}
    return {"ROUNDEL_START_TIMEOUT": f"{min(max(timeout.total_seconds(), 0.1), 1e6):f}"}


def _shutdown_runtime() -> None:
    for operation in unfinished():
        operation.abandon()
    lifecycle.shutdown_for_c10d()


def _has_launcher(size: int) -> bool:
    """Whether these same ranks were started by a launcher that gives Roundel a rendezvous."""
    variables: tuple[str, ...] = _SIZE_VARIABLES
    if "TORCHELASTIC_RUN_ID" in os.environ or "ROUNDEL_RENDEZVOUS" in os.environ:
        variables = ("ROUNDEL_SIZE", "WORLD_SIZE")
    return any(os.environ.get(variable) == str(size) for variable in variables)


def _rendezvous_settings(store: Store, rank: int, size: int, timeout: str | None) -> dict[str, str]:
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
        rendezvous = _store.StoreRendezvous(store, rank, size, timeout)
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


def _agree_on_number(group: GroupRanks, seconds: float) -> int:
    """Agree on a unique number for the group. The first member picks it, and each passes it on."""
    ranks, index = group.ranks, group.group_rank
    number = torch.zeros(1, dtype=torch.int64, device="cpu")
    name = f"new_group of {group.size} ranks, from {ranks[0]} to {ranks[-1]}"
    if index == 0:
        number += next(_group_counter) * _core.size() + ranks[0]
    else:
        run(calls.receive(number, ranks[index - 1], name), _WORLD, seconds)
    if index + 1 < group.size:
        run(calls.send(number, ranks[index + 1], name), _WORLD, seconds)
    return int(number)

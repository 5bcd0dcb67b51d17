"""Makes and ends groups. The default group starts the runtime, and others open process sets."""

import contextlib
import datetime
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from roundel import _core
from roundel._runtime import lifecycle
from roundel.torch.distributed import _calls as calls
from roundel.torch.distributed._backend import IS_C10D_BACKEND, CollectiveBackend
from roundel.torch.distributed._comm_hooks import replace_built_in_fp16_hook
from roundel.torch.distributed._group_ranks import GroupRanks
from roundel.torch.distributed._labels import track_ddp_modules
from roundel.torch.distributed._operations import destroyed_error, run
from roundel.torch.distributed._process_group import AsProcessGroup
from roundel.torch.distributed._rendezvous import restart_runtime, start_runtime

_WORLD = 0
_SHRINK_ABORT = 1
_open_groups: weakref.WeakSet["RoundelBackend"] = weakref.WeakSet()


class RoundelBackend(CollectiveBackend):
    supports_splitting = IS_C10D_BACKEND
    supports_shrinking = IS_C10D_BACKEND

    def __init__(
        self,
        group: GroupRanks,
        process_set: int,
        timeout: datetime.timedelta,
        name: str,
        store: Store,
    ) -> None:
        super().__init__(group, process_set, timeout, name)
        self._store = store
        _open_groups.add(self)

    @property
    def options(self) -> Any:
        """PyTorch copies them for a group that it splits off."""
        options = torch._C._distributed_c10d.Backend.Options("roundel", self._timeout())
        options.global_ranks_in_group = self._group.ranks
        return options

    def _timeout(self) -> datetime.timedelta:
        return datetime.timedelta(seconds=self._seconds)

    def split(self, store: Store, ranks: Sequence[int], opts: Any) -> "RoundelBackend | None":
        """`ranks` are ranks of this group. Only those take part, and the others get None."""
        if self._group.group_rank not in ranks:
            return None
        return _open_subgroup(self._group.subset(ranks), opts._timeout, opts.group_name, store)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """PyTorch calls it on the ranks that a new group leaves out, which NCCL needs."""

    def shrink(self, excluded: Sequence[int], flags: int, opts: Any = None) -> "RoundelBackend":
        """Only the remaining ranks call it, so the excluded ones may be dead."""
        _refuse_options(opts)
        if self._group.group_rank in excluded:
            raise ValueError(f"rank {self._group.group_rank} is excluded, so it must not shrink")
        remaining = [rank for rank in range(self._group.size) if rank not in excluded]
        group, name = self._group.subset(remaining), f"{self._name}:shrunk"
        store = PrefixStore("shrunk", self._store)
        if self._process_set != _WORLD:
            return _open_subgroup(group, self._timeout(), name, store)
        # A lost rank ends a runtime, so the others start a new one, with new ranks.
        if not flags & _SHRINK_ABORT:
            self._finish_collectives()
        _close_all_groups()
        restart_runtime(store, self._timeout(), group.group_rank, group.size)
        world = GroupRanks(range(group.size), group.group_rank)
        return _BackendType(world, _WORLD, self._timeout(), name, store)

    def shutdown(self) -> None:
        """Finish the collectives in flight, as Gloo does, and then free the group."""
        if not self._is_closed:
            self._finish_collectives()
            self.abort()

    def abort(self) -> None:
        """Fail the operations in flight, and free the group. Any thread may call it."""
        if self._is_closed:
            return
        if self._process_set == _WORLD:
            _close_all_groups()
            lifecycle.shutdown_for_c10d()
        else:
            self._close()

    def _finish_collectives(self) -> None:
        # All groups end with the default one, which PyTorch does not always shut down last.
        for group in list(_open_groups) if self._process_set == _WORLD else [self]:
            # An error stays in the operation's Work, and must not stop the program's clean-up.
            with contextlib.suppress(RuntimeError, ValueError):
                for operation in group._pending_collectives():
                    operation.wait(group._seconds)

    def _close(self) -> None:
        self._is_closed = True
        _open_groups.discard(self)
        for operation in self._pending():
            operation.cancel(destroyed_error())
        if self._process_set == _WORLD:
            _core.abort_blocking_world_calls()
        elif _core.is_initialized():
            _core.close_process_set(self._process_set)


class RoundelProcessGroup(AsProcessGroup, RoundelBackend):
    """For the releases in which Python cannot subclass c10d's Backend."""


_BackendType = RoundelBackend if IS_C10D_BACKEND else RoundelProcessGroup


def create_group(options: Any, backend_options: Any) -> RoundelBackend:
    """PyTorch calls it on the members only. For the default group, the list of ranks is empty."""
    _refuse_options(backend_options)
    if getattr(options, "enable_reconfigure", False):
        raise ValueError("Roundel does not support enable_reconfigure; use shrink_group")
    track_ddp_modules()
    replace_built_in_fp16_hook(RoundelBackend)
    rank, size, ranks = options.group_rank, options.group_size, options.global_ranks_in_group
    store, timeout, name = options.store, options.timeout, options.group_id
    if not ranks:
        # Older PyTorch releases do not call `shutdown` on a group.
        _close_all_groups()
        lifecycle.shutdown_for_c10d()
        start_runtime(store, timeout, rank, size)
        return _BackendType(GroupRanks(range(size), rank), _WORLD, timeout, name, store)
    if not _core.is_initialized() and len(ranks) < dist.get_world_size():
        raise ValueError(
            "beside another default backend, Roundel's first group must have all ranks; "
            "make one with new_group(backend='roundel'), or call roundel.torch.init()"
        )
    start_runtime(store, timeout, dist.get_rank(), dist.get_world_size())
    return _open_subgroup(GroupRanks(ranks, rank), timeout, name, store)


def _refuse_options(options: Any) -> None:
    if options is not None:
        raise ValueError(
            f"Roundel takes no pg_options, but got {type(options).__qualname__}; "
            "configure it through its ROUNDEL_ settings"
        )


def _close_all_groups() -> None:
    for group in list(_open_groups):
        group._close()


# The sets and handles of a runtime that has stopped would mean something else in the next one.
lifecycle.after_shutdown.append(_close_all_groups)


def _open_subgroup(
    group: GroupRanks, timeout: datetime.timedelta, name: str, store: Store
) -> RoundelBackend:
    number = _agree_on_number(group, timeout.total_seconds())
    return _BackendType(group, _core.open_process_set(number, group.ranks), timeout, name, store)


def _agree_on_number(group: GroupRanks, seconds: float) -> int:
    """Agree on a unique number for the group. The first member picks it, and each passes it on."""
    ranks, index = group.ranks, group.group_rank
    number = torch.zeros(1, dtype=torch.int64, device="cpu")
    name = f"new_group of {group.size} ranks, from {ranks[0]} to {ranks[-1]}"
    if index == 0:
        number += _core.new_process_set_number()
    else:
        run(calls.receive(number, ranks[index - 1], name), _WORLD, seconds)
    if index + 1 < group.size:
        run(calls.send(number, ranks[index + 1], name), _WORLD, seconds)
    return int(number)

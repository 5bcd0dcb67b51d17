"""Moving a storage to shared memory frees its old memory, even if it may not be resized."""

import functools
from typing import Any

import torch

from roundel import _core


def refuse_sharing_in_flight() -> None:
    """`share_memory_()` and a `multiprocessing.Queue` both go through one of these methods."""
    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        setattr(torch.UntypedStorage, name, _unless_in_flight(getattr(torch.UntypedStorage, name)))


def _unless_in_flight(share: Any) -> Any:
    @functools.wraps(share)
    def checked(storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        if _core.is_storage_held(storage) and not storage.is_shared():
            raise RuntimeError(
                "a tensor cannot move to shared memory while it is in flight; synchronize first"
            )
        return share(storage, *args, **kwargs)

    return checked

"""Keeps a DataLoader's workers alive when a scheduler signals every process of the job.

If a worker dies, its rank raises an error at an arbitrary line, before it can write a checkpoint.
"""

import ctypes
import multiprocessing
from typing import Any

from torch.utils.data._utils import signal_handling, worker

from roundel import _core

_torch_worker_loop: Any = worker._worker_loop
_set_torch_handlers: Any = vars(signal_handling)["_set_worker_signal_handlers"]


def install() -> None:
    vars(worker)["_worker_loop"] = _worker_loop


def _worker_loop(*args: Any, **kwargs: Any) -> None:
    """It is pickled by name, so a spawned worker runs it whatever its script imports."""
    vars(signal_handling)["_set_worker_signal_handlers"] = _set_handlers
    _torch_worker_loop(*args, **kwargs)


def _set_handlers() -> None:
    _set_torch_handlers()
    if rank := multiprocessing.parent_process():
        ctypes.CDLL(_core.__file__).roundel_outlast_preemption(rank.pid)

"""What this installation has, and what this job uses."""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

from roundel import _core

# The same in Open MPI and in the MPICH family.
_MPI_THREAD_MULTIPLE = 3


def mpi_enabled() -> bool:
    """Whether the ranks met through MPI."""
    return _core.is_initialized() and _core.uses_mpi()


def gloo_enabled() -> bool:
    """Whether the ranks met without MPI, which Horovod's programs know as Gloo."""
    return _core.is_initialized() and not _core.uses_mpi()


def mpi_threads_supported() -> bool:
    """Whether any thread of the program may call MPI."""
    if not _core.uses_mpi():
        raise ValueError("MPI is not enabled: this job's ranks met without it")
    if "mpi4py.MPI" in sys.modules:  # It may have loaded the library out of our sight.
        return bool(sys.modules["mpi4py.MPI"].Query_thread() == _MPI_THREAD_MULTIPLE)
    return _read_int(ctypes.CDLL(None).MPI_Query_thread) == _MPI_THREAD_MULTIPLE


def _read_int(function: Callable[..., int]) -> int:
    value = ctypes.c_int()
    function(ctypes.byref(value))
    return value.value


def _is_built(name: str) -> bool:
    return any(backend.name == name and backend.built for backend in _core.backends())


def mpi_built() -> bool:
    """Whether this installation has a module for Open MPI or for the MPICH family."""
    return _is_built("mpi") or _is_built("mpich")


def cuda_built() -> bool:
    """Whether this installation has the CUDA module."""
    return _is_built("cuda")


def nccl_built() -> int:
    """The version code of the NCCL that the CUDA module would load, or 0."""
    try:
        return _read_int(ctypes.CDLL("libnccl.so.2").ncclGetVersion) if cuda_built() else 0
    except OSError:
        return 0


def gloo_built() -> bool:
    """Whether ranks can meet without MPI. They always can."""
    return True


def ddl_built() -> bool:
    """Roundel has no backend for IBM's DDL."""
    return False


def ccl_built() -> bool:
    """Roundel has no backend for Intel's oneCCL."""
    return False


def rocm_built() -> bool:
    """Roundel has no backend for AMD's GPUs."""
    return False


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Record a timeline of all ranks in one file on rank 0's host, and end any earlier one.

    Rank 0's call does it for the job. The other ranks may make the call too, to no effect.
    """
    _core.start_timeline(os.fspath(file_path), bool(mark_cycles))


def stop_timeline() -> None:
    """End the timeline, if there is one. When this returns on rank 0, the file is complete."""
    _core.stop_timeline()


def stats() -> dict[str, Any]:
    """Return this rank's counts of operations, bytes and seconds since `init`."""
    return _core.stats()


def dump_recorder(folder: str | os.PathLike[str] = "") -> str:
    """Write this rank's last operations for `roundel report`, and return the file's path.

    The default folder is ROUNDEL_DUMP_DIR.
    """
    return _core.dump_recorder(os.fspath(folder))

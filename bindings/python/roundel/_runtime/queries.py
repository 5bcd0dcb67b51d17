"""Which backends are built and in use, and the diagnostics of a running job."""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

from roundel import _core

# The same in Open MPI and in the MPICH family.
_MPI_THREAD_MULTIPLE = 3


def mpi_enabled() -> bool:
    """Return whether the job was started through MPI."""
    return _core.is_initialized() and _core.uses_mpi()


def gloo_enabled() -> bool:
    """Return whether the job was started without MPI, which is what Gloo means in Horovod."""
    return _core.is_initialized() and not _core.uses_mpi()


def mpi_threads_supported() -> bool:
    """Return whether MPI runs with `MPI_THREAD_MULTIPLE`. It is an error without MPI."""
    if not _core.uses_mpi():
        raise ValueError("MPI is not enabled: this job was started without it")
    # mpi4py may have loaded the library without making its symbols global.
    if "mpi4py.MPI" in sys.modules:
        return bool(sys.modules["mpi4py.MPI"].Query_thread() == _MPI_THREAD_MULTIPLE)
    return _read_int(ctypes.CDLL(None).MPI_Query_thread) == _MPI_THREAD_MULTIPLE


def _read_int(function: Callable[..., int]) -> int:
    value = ctypes.c_int()
    function(ctypes.byref(value))
    return value.value


def _is_built(name: str) -> bool:
    return any(backend.name == name and backend.built for backend in _core.backends())


def mpi_built() -> bool:
    """Return whether this installation has a module for Open MPI or for the MPICH family."""
    return _is_built("mpi") or _is_built("mpich")


def cuda_built() -> bool:
    """Return whether this installation has the CUDA module."""
    return _is_built("cuda")


def nccl_built() -> int:
    """Return the version code of the NCCL that the CUDA module would load, or 0 without one."""
    try:
        return _read_int(ctypes.CDLL("libnccl.so.2").ncclGetVersion) if cuda_built() else 0
    except OSError:
        return 0


def gloo_built() -> bool:
    """Return True, since a job can always be started without MPI."""
    return True


def ddl_built() -> bool:
    """Return False, since Roundel has no backend for IBM's DDL."""
    return False


def ccl_built() -> bool:
    """Return False, since Roundel has no backend for Intel's oneCCL."""
    return False


def rocm_built() -> bool:
    """Return False, since Roundel has no backend for AMD's GPUs."""
    return False


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Start recording a timeline of all ranks in one file on rank 0's host.

    This ends any earlier timeline. Only rank 0's call has an effect, but all ranks may call it.
    `mark_cycles` also marks the start of each negotiation round.
    """
    _core.start_timeline(os.fspath(file_path), bool(mark_cycles))


def stop_timeline() -> None:
    """End the timeline, if there is one. The file is complete when this returns on rank 0."""
    _core.stop_timeline()


def stats() -> dict[str, Any]:
    """Return this rank's counts of operations, bytes and seconds since `init`."""
    return _core.stats()


def dump_recorder(folder: str | os.PathLike[str] = "") -> str:
    """Write this rank's recent operations for `roundel report`, and return the file's path.

    The default folder is `ROUNDEL_DUMP_DIR`.
    """
    return _core.dump_recorder(os.fspath(folder))

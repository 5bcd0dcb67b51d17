"""What this installation has, and what this job uses."""

import ctypes
import sys
from collections.abc import Callable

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
    return _ask(ctypes.CDLL(None).MPI_Query_thread) == _MPI_THREAD_MULTIPLE


def _ask(function: Callable[..., int]) -> int:
    answer = ctypes.c_int()
    function(ctypes.byref(answer))
    return answer.value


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
        return _ask(ctypes.CDLL("libnccl.so.2").ncclGetVersion) if cuda_built() else 0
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

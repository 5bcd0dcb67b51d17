"""What this installation has, and what this job uses."""

from roundel import _core


def mpi_enabled() -> bool:
    """Whether the ranks met through MPI."""
    return _core.is_initialized() and _core.uses_mpi()


def _is_built(name: str) -> bool:
    return any(backend.name == name and backend.built for backend in _core.backends())


def mpi_built() -> bool:
    """Whether this installation has a module for Open MPI or for the MPICH family."""
    return _is_built("mpi") or _is_built("mpich")


def cuda_built() -> bool:
    """Whether this installation has the CUDA module."""
    return _is_built("cuda")

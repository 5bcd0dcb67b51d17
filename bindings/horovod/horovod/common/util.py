"""What this installation has, for programs that ask before they import a framework."""

import importlib.util

from roundel._runtime import queries


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether `horovod.<ext_base_name>` can be imported."""
    return ext_base_name == "torch" and importlib.util.find_spec("torch") is not None


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    return extension_available(ext_base_name) and queries.cuda_built()


def mpi_built(verbose: bool = False) -> bool:
    return queries.mpi_built()


def gloo_built(verbose: bool = False) -> bool:
    return queries.gloo_built()


def nccl_built(verbose: bool = False) -> int:
    if extension_available("torch"):
        importlib.import_module("torch")  # Its wheels bring the NCCL that a job would use.
    return queries.nccl_built()


def ddl_built(verbose: bool = False) -> bool:
    return queries.ddl_built()


def ccl_built(verbose: bool = False) -> bool:
    return queries.ccl_built()

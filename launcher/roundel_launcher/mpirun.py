"""A launch through Open MPI's mpirun."""

import os
import shutil
from typing import NoReturn

from roundel import _core
from roundel_launcher.job import Job


def is_usable() -> bool:
    has_module = any(
        b.name == "mpi" and b.available and "Open MPI" in b.detail for b in _core.backends()
    )
    return has_module and shutil.which("mpirun") is not None


def launch(job: Job) -> NoReturn:
    # By default mpirun would pin each of two ranks, with all its threads, to a single core.
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--tag-output"]
    os.execvpe("mpirun", ["mpirun", *options, "-np", str(job.ranks), *job.command], job.environment)

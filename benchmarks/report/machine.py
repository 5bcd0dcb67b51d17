"""Describes what a figure was measured on."""

import datetime
import os
import platform
from importlib.metadata import version

from benchmarks.common.jobs import run
from benchmarks.training.yardstick import HOROVOD


def _lscpu(name: str) -> str:
    lines = (line.partition(":") for line in run(["env", "LC_ALL=C", "lscpu"]).splitlines())
    return next((value.strip() for key, _, value in lines if key.strip() == name), "")


def _cores() -> str:
    return f"{len(os.sched_getaffinity(0))} cores of {_lscpu('Model name')}"


def describe() -> str:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") / 2**30
    kind = "A virtual machine" if _lscpu("Hypervisor vendor") else "A machine"
    system = platform.freedesktop_os_release()["PRETTY_NAME"]
    mpi = run(["mpirun", "--version"]).splitlines()[0].split()[-1]
    theirs = dict(path.name.rsplit("-", 2)[:2] for path in HOROVOD.glob("conda-meta/*.json"))
    python = f"Python {platform.python_version()}, PyTorch {version('torch')}"
    lines = [
        f"- {kind} with {_cores()}, and {memory:.0f} GiB of memory.",
        f"- {system}, {python} and Open MPI {mpi}.",
    ]
    if "horovod" in theirs:
        lines.append("- Horovod {horovod} on MPICH {mpich} and PyTorch {pytorch}.".format(**theirs))
    return "\n".join(lines)


def stamp() -> str:
    """Each section has its own date and processor, because it can be measured alone."""
    return f"<sub>Measured on {datetime.date.today()}, on {_cores()}.</sub>"

"""Which mpirun there is, and its command line.

It runs on the first host. In place of ssh it is given `echo`, so it prints a line for each other
host: that host's name, and the command that starts MPI's daemon there. The host's agent runs it.
So a job needs no ssh between its hosts, and no variable travels on a command line.
"""

import contextlib
import os
import pwd
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from roundel import _core
from roundel_launcher.mpi_ranks import HYDRA_SCRIPT, OPEN_MPI_SCRIPT, rank_command

ECHO = "/bin/echo"
# By default mpirun would pin each of two ranks, with all its threads, to a single core.
OPEN_MPI_OPTIONS = "--allow-run-as-root --oversubscribe --bind-to none --stdin none"
OPEN_MPI_ACROSS_HOSTS = {
    "plm": "^slurm,tm,lsf",  # The hosts are those given, also inside a batch job.
    "ras": "^slurm,tm,lsf,gridengine",
    "plm_rsh_no_tree_spawn": "1",
    "plm_rsh_pass_environ_mca_params": "0",
    "if_base_do_not_resolve": "1",
    "rmaps_base_mapping_policy": "slot",
}


class Node(NamedTuple):
    ip: str
    ranks: int


@dataclass(frozen=True)
class OpenMpi:
    program: str
    name = "Open MPI"

    def node_names(self, nodes: Sequence[Node]) -> list[str]:
        """Made up, since it takes no IPv6 address and contacts none of them itself."""
        return ["localhost", *(f"roundel-host{at}" for at in range(1, len(nodes)))]

    def command(self, nodes: Sequence[Node], command: list[str]) -> list[str]:
        words = [self.program, *OPEN_MPI_OPTIONS.split(), "--mca", "plm_rsh_agent", ECHO]
        if len(nodes) > 1:
            words.append("--leave-session-attached")
            for name, value in OPEN_MPI_ACROSS_HOSTS.items():
                words += ["--mca", name, value]
        places = _places("--host", self.node_names(nodes), nodes)
        return [*words, *places, *rank_command(OPEN_MPI_SCRIPT, command)]


@dataclass(frozen=True)
class Hydra:
    """The launcher of MPICH and Intel MPI."""

    program: str
    name = "MPICH"

    def node_names(self, nodes: Sequence[Node]) -> list[str]:
        return [node.ip for node in nodes]

    def command(self, nodes: Sequence[Node], command: list[str]) -> list[str]:
        words = [self.program, "-genvnone", "-wdir", "/", "-localhost", nodes[0].ip]
        words += ["-launcher", "rsh", "-launcher-exec", ECHO]
        places = _places("-hosts", self.node_names(nodes), nodes)
        return [*words, *places, *rank_command(HYDRA_SCRIPT, command)]


Mpi = OpenMpi | Hydra


def find() -> Mpi | None:
    """The launcher on the path, if Roundel has a module for its MPI."""
    program = next(filter(shutil.which, ["mpirun", "mpiexec"]), None)
    if program is None:
        return None
    modules = {b.name: b.detail for b in _core.backends() if b.available}
    asked = subprocess.run([program, "--version"], stdin=subprocess.DEVNULL, capture_output=True)
    if b"open-mpi.org" in asked.stdout or b"Open MPI" in asked.stdout:
        return OpenMpi(program) if "Open MPI" in modules.get("mpi", "") else None
    if b"HYDRA" in asked.stdout or b"Intel(R) MPI" in asked.stdout:
        return Hydra(program) if "mpich" in modules else None
    return None


def is_usable() -> bool:
    """Whether `roundel run` would start ranks through Open MPI."""
    return isinstance(find(), OpenMpi)


def daemon_command(printed: str) -> list[str]:
    """Open MPI writes it for the user's login shell, and csh has a syntax of its own."""
    with contextlib.suppress(KeyError):
        if (shell := pwd.getpwuid(os.getuid()).pw_shell).endswith("csh"):
            return [shell, "-f", "-c", printed]
    return ["/bin/sh", "-c", printed]


def _places(flag: str, names: list[str], nodes: Sequence[Node]) -> list[str]:
    slots = ",".join(f"{name}:{node.ranks}" for name, node in zip(names, nodes, strict=True))
    return [flag, slots, "-np", str(sum(node.ranks for node in nodes))]

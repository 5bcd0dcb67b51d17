"""Finds mpirun, and builds its command line.

It runs on the first host. In place of ssh it is given a program that only prints: for each other
host, a line with its name and the command that starts MPI's daemon. That host's agent runs it.
So a job needs no ssh between its hosts, and no variable travels on a command line.
"""

import contextlib
import os
import pwd
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from roundel import _core
from roundel_launcher.agent.processes import helper_command

# By default mpirun would pin each of two ranks, with all its threads, to a single core.
OPEN_MPI_OPTIONS = {
    "allow-run-as-root": [],
    "oversubscribe": [],
    "bind-to": ["none"],
    "stdin": ["none"],
}
MCA_FLAGS = ("mca", "gmca", "prtemca")
# The hosts are those given, also inside a batch job. Release 5 calls PBS's allocator `pbs`.
OPEN_MPI_ALWAYS = {
    "plm": "^slurm,tm,lsf,pals",
    "ras": "^slurm,tm,pbs,lsf,gridengine",
    "plm_rsh_agent": "/bin/echo",
}
OPEN_MPI_ACROSS_HOSTS = {
    "plm_rsh_no_tree_spawn": "1",
    "plm_rsh_pass_environ_mca_params": "0",
    "if_base_do_not_resolve": "1",
    "rmaps_base_mapping_policy": "slot",
}
# Hosts are named with this and their index. Open MPI rejects IPv6 addresses, and contacts no host.
PLACEHOLDER_NAME = "roundel-host"
PRINT_COMMAND = os.path.join(os.path.dirname(__file__), "print-command")
# Intel's Hydra takes a number of ranks for each host only from a regular file.
HYDRA_START = """
file=$(command -p mktemp) && echo "$1" >"$file" && exec 8<"$file" && command -p rm "$file" || exit
shift
I_MPI_HYDRA_BRANCH_COUNT=0 exec "$@" 9>&1
"""
# Where `exec` goes in a daemon's command. A shell that stayed as its parent would die of SIGTERM.
BEFORE_DAEMON = re.compile(r"(?<![^;\s])(?=[^;\s]*(orted|prted|(pmi|bstrap)_proxy)\"?\s)")


class Node(NamedTuple):
    ip: str
    ranks: int


class Daemon(NamedTuple):
    node: int
    command: list[str]


@dataclass(frozen=True)
class OpenMpi:
    program: str
    arguments: tuple[str, ...] = ()
    name = "Open MPI"

    def can_span(self, nodes: Sequence[Node]) -> bool:
        """False if one machine is listed twice, since its two daemons would share their files."""
        return len({node.ip for node in nodes}) == len(nodes)

    def command(self, nodes: Sequence[Node]) -> list[str]:
        options, parameters = dict(OPEN_MPI_OPTIONS), dict(OPEN_MPI_ALWAYS)
        given = {word.lstrip("-") for word in self.arguments}
        if len(nodes) > 1:
            options["leave-session-attached"] = []
            parameters |= OPEN_MPI_ACROSS_HOSTS
            if "map-by" in given:  # A host's ranks must still be consecutive.
                del parameters["rmaps_base_mapping_policy"]
                options["rank-by"] = ["slot"]
        words = [self.program, *self.arguments]
        for name, values in options.items():
            words += [] if name in given else [f"--{name}", *values]
        for name, value in parameters.items():
            words += ["--mca", name, value]
        slots = [f"{PLACEHOLDER_NAME}{at}:{node.ranks}" for at, node in enumerate(nodes)]
        slots[0] = f"localhost:{nodes[0].ranks}"
        words += ["--host", ",".join(slots), "-np", _size(nodes)]
        return [*words, *helper_command("mpi_stub.py"), "OMPI_COMM_WORLD_RANK"]

    def daemon(self, nodes: Sequence[Node], printed: str) -> Daemon | None:
        match = re.fullmatch(rf"{PLACEHOLDER_NAME}([0-9]{{1,9}}) (.*)", printed)
        if not match or int(match[1]) >= len(nodes):
            return None
        shell = ["/bin/sh"]
        with contextlib.suppress(KeyError):  # The command is in the syntax of the user's shell.
            if (own := pwd.getpwuid(os.getuid()).pw_shell).endswith("csh"):
                shell = [own, "-f"]
        return Daemon(int(match[1]), [*shell, "-c", BEFORE_DAEMON.sub("exec ", match[2], count=1)])


@dataclass(frozen=True)
class Hydra:
    """The launcher of MPICH and Intel MPI."""

    program: str
    arguments: tuple[str, ...] = ()
    name = "MPICH"

    def can_span(self, nodes: Sequence[Node]) -> bool:
        """It tells hosts apart by their IPv4 addresses."""
        return len({node.ip for node in nodes if ":" not in node.ip}) == len(nodes)

    def command(self, nodes: Sequence[Node]) -> list[str]:
        words = [self.program, "-genvnone", "-wdir", "/", "-localhost", nodes[0].ip, "-launcher"]
        words += ["fork"] if len(nodes) == 1 else ["rsh", "-launcher-exec", PRINT_COMMAND]
        words += ["-machinefile", "/dev/fd/8", "-np", _size(nodes), *self.arguments]
        words += [*helper_command("mpi_stub.py"), "PMI_RANK"]
        machines = "\n".join(f"{node.ip}:{node.ranks}" for node in nodes)
        return ["/bin/sh", "-c", HYDRA_START, "roundel", machines, *words]

    def daemon(self, nodes: Sequence[Node], printed: str) -> Daemon | None:
        ip, _, command = printed.partition(" ")
        if ip not in (ips := [node.ip for node in nodes]):
            return None
        # Intel's Hydra ignores -localhost, and uses a name that the other hosts may not know.
        command = re.sub(r"(?<= --upstream-host )\S+", nodes[0].ip, command)
        return Daemon(
            ips.index(ip), ["/bin/sh", "-c", BEFORE_DAEMON.sub("exec ", command, count=1)]
        )


Mpi = OpenMpi | Hydra


def find(arguments: Sequence[str] = ()) -> Mpi | None:
    """The launcher on the path, if Roundel has a module for its MPI. `arguments` are the user's."""
    program = next(filter(shutil.which, ["mpirun", "mpiexec"]), None)
    if program is None:
        return None
    modules = {b.name: b.detail for b in _core.backends() if b.available}
    asked = subprocess.run([program, "--version"], stdin=subprocess.DEVNULL, capture_output=True)
    if b"open-mpi.org" in asked.stdout or b"Open MPI" in asked.stdout:
        is_built = "Open MPI" in modules.get("mpi", "")
        return OpenMpi(program, _adopt_parameters(arguments)) if is_built else None
    if b"HYDRA" in asked.stdout or b"Intel(R) MPI" in asked.stdout:
        return Hydra(program, tuple(arguments)) if "mpich" in modules else None
    return None


def is_usable() -> bool:
    """Whether `roundel run` would start ranks through Open MPI."""
    return isinstance(find(), OpenMpi)


def is_noise(line: bytes) -> bool:
    """Open MPI warns if our stand-in for ssh starts sooner than it expects."""
    return re.search(rb"plm:[rs]sh: Warning: setpgid\(", line) is not None


def with_real_names(message: bytes, hosts: Sequence[str]) -> bytes:
    names = {f"{PLACEHOLDER_NAME}{at}".encode(): host.encode() for at, host in enumerate(hosts)}
    return re.sub(rb"[\w-]+", lambda word: names.get(word[0], word[0]), message)


def _adopt_parameters(arguments: Sequence[str]) -> tuple[str, ...]:
    """Drop the parameters for starting daemons, which is the agents' job, and export the others.

    Once they are in the environment, the launcher does not override them with its own network.
    """
    kept, rest = [], list(arguments)
    while rest:
        if not (rest[0].startswith("-") and rest[0].lstrip("-") in MCA_FLAGS and len(rest) >= 3):
            kept.append(rest.pop(0))
            continue
        flag, name, value, *rest = rest
        if not name.startswith("plm_rsh_") and name not in OPEN_MPI_ALWAYS | OPEN_MPI_ACROSS_HOSTS:
            kept += [flag, name, value]
            os.environ[f"OMPI_MCA_{name}"] = value
    return tuple(kept)


def _size(nodes: Sequence[Node]) -> str:
    return str(sum(node.ranks for node in nodes))

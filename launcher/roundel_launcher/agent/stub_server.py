"""Lets a host's supervisor start the ranks of an MPI job itself, as it does without MPI.

mpirun splices ranks' unfinished lines into each other, takes some of their arguments for its own,
turns signals into others, and kills all ranks soon after one has ended. So it starts only a stub
for each rank, which hands over the variables, the socket and the CPUs that MPI has given it. It
learns of a rank's end only when the supervisor releases the stub.
"""

import contextlib
import fnmatch
import marshal
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from roundel_launcher.agent.local_socket import LocalServer
from roundel_launcher.agent.messages import WorkerSpec
from roundel_launcher.agent.mpirun import OpenMpi
from roundel_launcher.common import environment

SHARED_MEMORY = "/dev/shm"
# Where the components of Open MPI 4 and 5 keep their segments.
SEGMENT_FOLDERS = [
    f"OMPI_MCA_{component}_backing_directory"
    for component in ("btl_vader", "btl_sm", "osc_sm", "osc_rdma")
]
# A stub's variables that come from a shell, describe the first host, or are only for mpirun.
NOT_FOR_RANKS = """
    PWD OLDPWD SHLVL _ IFS PS[1-4] OPTIND PPID LINENO ROUNDEL_MPI_STUBS
    OMPI_MCA_*_if_include OMPI_MCA_*_backing_directory
"""


@dataclass(frozen=True)
class RankSetup:
    """What MPI has prepared for one rank."""

    rank: int
    environment: dict[str, str]
    cpus: list[int]
    # Keyed by the numbers that the rank expects. The receiver closes them.
    descriptors: dict[int, int]


class StubServer(LocalServer):
    def __init__(self, spec: WorkerSpec) -> None:
        super().__init__(f"roundel-mpi-{secrets.token_hex(12)}", socket.SOCK_STREAM)
        name = f"roundel-mpi-{secrets.token_hex(6)}"
        # MPI removes its files only if it exits normally, so it gets folders that we can remove.
        self.folders = [os.path.join(tempfile.gettempdir(), name)]
        self._for_ranks = spec.environment
        if os.access(SHARED_MEMORY, os.W_OK) and spec.mpi == OpenMpi.name:
            self.folders.append(os.path.join(SHARED_MEMORY, f"{name}-segments"))
            self._for_ranks = dict.fromkeys(SEGMENT_FOLDERS, self.folders[1]) | self._for_ranks
        self._for_mpirun = spec.mpirun_environment | {"TMPDIR": self.folders[0]}
        self.mpirun_environment = spec.environment | self._for_mpirun
        self.mpirun_environment["ROUNDEL_MPI_STUBS"] = self.name
        self._ranks: dict[socket.socket, int] = {}
        # Set when MPI has killed a stub, as it does to end a job.
        self.has_lost_stub = False

    def receive(self) -> Iterator[RankSetup]:
        for connection in self._readable():
            descriptors: list[int] = []
            with contextlib.suppress(ConnectionError):
                descriptors = socket.recv_fds(connection, 1, 2)[1]
            if descriptors:
                setup = self._read(*descriptors)
                self._ranks[connection] = setup.rank
                yield setup
            else:
                self._drop(connection)
                self.has_lost_stub |= self._ranks.pop(connection, None) is not None

    def release(self, rank: int) -> None:
        """Let a rank's stub exit."""
        for connection in [c for c, own in self._ranks.items() if own == rank]:
            self._drop(connection)
            del self._ranks[connection]

    def _read(self, record: int, *inherited: int) -> RankSetup:
        with open(record, "rb") as file:
            rank, block, cpus = marshal.load(file)
        variables, patterns = environment.parse(block), NOT_FOR_RANKS.split()
        from_mpi = {
            name: value
            for name, value in variables.items()
            if value != self._for_mpirun.get(name)
            and not any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
        }
        descriptors = {int(variables["PMI_FD"]): descriptor for descriptor in inherited}
        return RankSetup(rank, self._for_ranks | from_mpi, cpus, descriptors)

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
import selectors
import socket
import struct
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from roundel_launcher.agent.mpirun import OpenMpi
from roundel_launcher.common import environment
from roundel_launcher.common.errors import Share

CREDENTIALS = struct.Struct("iII")
SHARED_MEMORY = "/dev/shm"
# Where the components of Open MPI 4 and 5 keep their segments.
SEGMENT_FOLDERS = [
    f"OMPI_MCA_{component}_backing_directory"
    for component in ("btl_vader", "btl_sm", "osc_sm", "osc_rdma")
]
# What a stub has from a shell on the way, from the first host, or for mpirun's own sake.
NOT_FOR_RANKS = """
    PWD OLDPWD SHLVL _ IFS PS[1-4] OPTIND PPID LINENO ROUNDEL_MPI_STUBS
    OMPI_MCA_*_if_include OMPI_MCA_*_backing_directory
"""


@dataclass(frozen=True)
class RankSpec:
    """What MPI has prepared for one rank."""

    rank: int
    environment: dict[str, str]
    cpus: list[int]
    # By the numbers that the rank expects. The receiver closes them.
    descriptors: dict[int, int]


class Stubs:
    """It never blocks. A selector sees it as readable when `receive` has something to do."""

    def __init__(self, share: Share) -> None:
        given = share.environment
        name = f"roundel-mpi-{secrets.token_hex(6)}"
        # MPI removes its files only if it ends in peace, so it gets folders that go as a whole.
        self.folders = [os.path.join(tempfile.gettempdir(), name)]
        self._for_ranks = dict(given)
        if os.access(SHARED_MEMORY, os.W_OK) and share.mpi == OpenMpi.name:
            self.folders.append(os.path.join(SHARED_MEMORY, f"{name}-segments"))
            self._for_ranks = dict.fromkeys(SEGMENT_FOLDERS, self.folders[1]) | self._for_ranks
        self._starters_own = share.starter_variables | {"TMPDIR": self.folders[0]}
        address = f"roundel-mpi-{secrets.token_hex(12)}"
        self.starter_environment = {**given, **self._starters_own, "ROUNDEL_MPI_STUBS": address}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + address)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._selector = selectors.EpollSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._ranks: dict[socket.socket, int | None] = {}
        # The ranks whose stubs MPI has killed, as it does to end a job.
        self.killed: set[int] = set()

    def fileno(self) -> int:
        return self._selector.fileno()

    def receive(self) -> Iterator[RankSpec]:
        self._admit()
        ready = {key.fileobj for key, _ in self._selector.select(0)}
        for line in [line for line in self._ranks if line in ready]:
            descriptors: list[int] = []
            with contextlib.suppress(ConnectionError):
                descriptors = socket.recv_fds(line, 1, 2)[1]
            if descriptors:
                spec = self._read(*descriptors)
                self._ranks[line] = spec.rank
                yield spec
            elif (rank := self._hang_up(line)) is not None:
                self.killed.add(rank)

    def release(self, rank: int) -> None:
        """Let a rank's stub exit."""
        for line in [line for line, own in self._ranks.items() if own == rank]:
            self._hang_up(line)

    def close(self) -> None:
        for line in (*self._ranks, self._listener):
            line.close()
        self._selector.close()

    def _admit(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                line, _ = self._listener.accept()
                peer = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
                if CREDENTIALS.unpack(peer)[1] == os.geteuid():
                    self._ranks[line] = None
                    self._selector.register(line, selectors.EVENT_READ)
                else:
                    line.close()

    def _hang_up(self, line: socket.socket) -> int | None:
        self._selector.unregister(line)
        line.close()
        return self._ranks.pop(line)

    def _read(self, record: int, *inherited: int) -> RankSpec:
        with open(record, "rb") as file:
            rank, block, cpus = marshal.load(file)
        variables, patterns = environment.parse(block), NOT_FOR_RANKS.split()
        from_mpi = {
            name: value
            for name, value in variables.items()
            if value != self._starters_own.get(name)
            and not any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
        }
        descriptors = {int(variables["PMI_FD"]): descriptor for descriptor in inherited}
        return RankSpec(rank, self._for_ranks | from_mpi, cpus, descriptors)

"""Every message between the driver and an agent. `stream.py` encodes them.

A worker is one process of the user's program. In a fixed job its number is its rank. In an elastic
job it keeps its number while its rank changes.
"""

from dataclasses import dataclass, field

from roundel_launcher.common.interfaces import Address

TYPES: dict[str, type["Message"]] = {}


@dataclass
class Message:
    """Fields hold JSON's types or dataclasses. A field named `data` holds raw bytes."""

    def __init_subclass__(cls) -> None:
        TYPES[cls.__name__] = cls


class Heartbeat(Message):
    """Sent by either side when it has nothing else to send."""


# Requests from the driver. An agent gives each one reply, in order.


class Request(Message):
    """The base of all requests. A plain `Request` only tests that the agent is up."""


class Reply(Message):
    pass


@dataclass
class Listen(Request):
    """Open the port at which other hosts probe this one. The reply is an `Endpoint`."""

    ports: list[int]  # The bounds of a `range`.
    is_public: bool = True  # If not, it listens only on the loopback.
    padding: int = 0  # Bytes to send after the token, which tests full-size packets.


@dataclass
class Endpoint(Reply):
    name: str
    addresses: list[Address]
    port: int
    token: str


@dataclass
class CheckHost(Request):
    """Adopt the launcher's environment, and check that the job can run here."""

    program: str
    environment: dict[str, str] = field(default_factory=dict)
    mpi: str = ""  # The MPI that the host must have, if any.
    listen: Listen | None = None


@dataclass
class HostReport(Reply):
    cores: int
    store_port: int  # A free port for torch.distributed's store.
    configured: list[str]  # Network variables of MPI and NCCL that the launcher must not set.
    endpoint: Endpoint | None


@dataclass
class Target:
    ip: str
    port: int
    token: str  # Another host may have the same address, on a network of its own.


@dataclass
class Probe(Request):
    """Connect to each target. Once each host has answered at one address, wait `grace` s more."""

    targets: list[Target]
    grace: float
    timeout: float


@dataclass
class ProbeResult(Reply):
    problems: list[str]  # One for each target, and empty if it answered.


@dataclass
class GatherFacts(Request):
    """From `roundel doctor`. The reply is `facts.Facts`."""

    environment: dict[str, str]
    timeout: float


# Commands from the driver, which get no reply.


@dataclass
class WorkerSpec(Message):
    """Starts a host's part of the job. All other commands come after it."""

    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    ranks: list[int] = field(default_factory=list)
    rank_environments: list[dict[str, str]] = field(default_factory=list)
    # Under MPI: its name, the command of mpirun or of this host's daemon, and variables for that.
    mpi: str = ""
    mpirun: list[str] = field(default_factory=list)
    mpirun_environment: dict[str, str] = field(default_factory=dict)
    # An elastic host starts with no ranks. Each later worker gets `data` as its standard input.
    is_elastic: bool = False
    data: bytes = b""


@dataclass
class Input(Message):
    """Standard input for rank 0. It is empty at the end of the file."""

    data: bytes


@dataclass
class SendSignal(Message):
    number: int
    is_preemption: bool = False  # Then only the process that called `init` gets it.


@dataclass
class Notify(Message):
    """Send one of the packets that `server.py` lists, to one worker or to all."""

    header: str
    text: str
    worker: int | None = None
    skip_commit: bool = False  # An elastic job goes on without this worker, so it need not save.


@dataclass
class ReleaseStub(Message):
    """Let MPI see that a rank has exited."""

    worker: int


class WatchActivity(Message):
    """From now on, send `Busy` whenever the workers do something."""


class Suspend(Message):
    pass


class Resume(Message):
    pass


@dataclass
class Finish(Message):
    """Kill what is left, wait up to `timeout` seconds for mpirun, and send `Done`."""

    timeout: float
    wants_dumps: bool = False


@dataclass
class StartWorker(Message):
    worker: int
    environment: dict[str, str]


@dataclass
class KillWorker(Message):
    worker: int


@dataclass
class WriteCommits(Message):
    """Have the workers write their last commit, except those that handle the coming signal."""

    coming_signal: int | None


# Events from an agent, about one worker.


@dataclass
class WorkerEvent(Message):
    worker: int


@dataclass
class Started(WorkerEvent):
    pid: int


@dataclass
class Initialized(WorkerEvent):
    """Its `init` has returned. On a sub-communicator, `rank` is its rank there."""

    rank: int
    pid: int


@dataclass
class Note(WorkerEvent):
    """A line for the job's summary."""

    text: str


@dataclass
class Failed(WorkerEvent):
    text: str


@dataclass
class PeerLost(Failed):
    """It failed because of the rank `culprit`, which is -1 if unknown."""

    culprit: int
    culprit_pid: int
    kind: str  # A `Failure::Kind`, such as "exited" or "frozen".


@dataclass
class Stopped(WorkerEvent):
    is_stopped: bool


@dataclass
class Exited(WorkerEvent):
    code: int  # Negative for a signal.
    is_oom: bool = False
    is_aborted: bool = False  # It was still running when MPI ended the job.


@dataclass
class JoinRequested(WorkerEvent):
    """It waits for the next generation, whose rendezvous it could host at `port`."""

    port: int


@dataclass
class Synced(WorkerEvent):
    """It holds the training state, as of that many commits."""

    commits: int


# Events from an agent, about its host.


@dataclass
class Output(Message):
    worker: int | None  # None for mpirun.
    stream: str
    data: bytes  # Empty at the end of the stream.


class InputTaken(Message):
    pass


@dataclass
class Dump(Message):
    """A flight recorder's file."""

    name: str
    mtime_ns: int
    data: bytes


class Busy(Message):
    pass


class Suspended(Message):
    pass


@dataclass
class Signalled(Message):
    """The agent itself was sent a signal."""

    number: int


class StubsKilled(Message):
    """MPI is ending the job."""


@dataclass
class MpirunExited(Message):
    code: int


@dataclass
class CommitReport(Message):
    """A worker has written its last commit to `path`, unless there is a `problem`."""

    path: str = ""
    commits: int = 0
    problem: str = ""


class CommitsWritten(Message):
    """Follows `WriteCommits`, within the grace period."""


@dataclass
class Progress(Message):
    """The step of `GatherFacts` that begins now."""

    step: str


@dataclass
class LoginOutput(Message):
    """The first line that the host's login printed."""

    text: str


class Done(Message):
    """The host's workers are gone, and all their output has been sent."""


@dataclass
class HostError(Message):
    """The base of a host's errors. A plain `HostError` says that a worker could not be started."""

    text: str
    status: int  # The exit status that it gives the job.


class Rejected(HostError, Reply):
    """The reply to a request that failed."""


@dataclass
class Disconnected(HostError):
    """The last message of every channel. The channel creates it; no agent sends it."""

    cause: str = "lost"  # Or "timeout", "spawn", "ssh", "start" or "version".
    stderr: str = ""

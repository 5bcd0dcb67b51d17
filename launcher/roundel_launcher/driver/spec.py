"""Describes a job. Its settings are not here: they are in the launcher's environment."""

from dataclasses import dataclass, field

from roundel_launcher.agent.mpirun import Mpi
from roundel_launcher.backends.base import BackendOptions
from roundel_launcher.common.hosts import Slots


@dataclass(frozen=True)
class ElasticSpec:
    min_ranks: int
    max_ranks: int
    # A shell command that prints the hosts. Without one, they are `JobSpec.slots`.
    discovery_script: str | None
    # For a host that the script prints without a number.
    slots_per_host: int | None
    # How many seconds to wait for enough slots.
    timeout: float
    # How often the job may change its ranks. None means no limit.
    reset_limit: int | None
    # The shortest and the longest time for which a failed host is blacklisted, in seconds.
    cooldown: tuple[int, int] | None


@dataclass(frozen=True)
class JobSpec:
    command: list[str]
    # The number of ranks in the first generation. An elastic job may start with more.
    size: int
    slots: Slots
    backend_options: BackendOptions = field(default_factory=BackendOptions)
    mpi: Mpi | None = None
    elastic: ElasticSpec | None = None
    # Off for horovodrun, whose programs may take these variables for a sign of torchrun.
    sets_torchrun_variables: bool = True
    serves_torch_distributed: bool = False

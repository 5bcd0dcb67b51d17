"""What `roundel doctor` learns about a host. Its checks judge it."""

import contextlib
import ctypes
import importlib.metadata
import os
import platform
import re
import resource
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from roundel import _core
from roundel_launcher.agent import mpirun
from roundel_launcher.agent.messages import Reply
from roundel_launcher.common import environment

NVIDIA_VENDOR = "0x10de"
DISPLAY_CLASS = "0x03"


@dataclass
class Facts(Reply):
    """Text is empty for what is absent, and a limit is None where there is none."""

    # The same for two names of one host.
    identity: str = ""
    python: str = ""
    numpy: str = ""
    torch: str = ""
    directory_problem: str = ""
    setting_problems: list[str] = field(default_factory=list)
    mpi_launcher: str = ""
    mpi_library: str = ""

    file_size_limit: int | None = None
    open_file_limit: int | None = None
    memlock_limit: int | None = None
    shm_size: int = 0
    shm_free: int = 0

    mtus: dict[str, int] = field(default_factory=dict)
    interfaces_down: list[str] = field(default_factory=list)

    rdma_devices: list[str] = field(default_factory=list)
    # The verbs backend's list of ports, and the port and GID that a rank would choose.
    rdma_ports: str = ""
    rdma_choice: str = ""
    rdma_problem: str = ""

    gpus_on_bus: int = 0
    gpus: int = 0
    driver: str = ""
    cuda: str = ""
    cuda_problem: str = ""
    has_cuda_module: bool = False
    nccl: str = ""
    has_peer_memory: bool = False


def gather(announce: Callable[[str], None]) -> Facts:
    """`announce` is called before each step that can hang."""
    facts = Facts(python=platform.python_version())
    announce("entering the working directory")
    try:
        os.chdir(os.environ["PWD"])
    except OSError as error:
        facts.directory_problem = f"cannot enter {os.environ['PWD']}: {error.strerror}"
    facts.numpy, facts.torch = _version_of("numpy"), _version_of("torch")
    facts.setting_problems = [setting.problem for setting in _core.settings() if setting.problem]
    _add_limits(facts)
    _add_interfaces(facts)
    announce("loading the MPI, RDMA and GPU libraries")
    backends = {backend.name: backend for backend in _core.backends()}
    announce("running mpirun --version")
    if mpi := mpirun.find():
        facts.mpi_launcher = mpi.name
        facts.mpi_library = backends["mpi" if isinstance(mpi, mpirun.OpenMpi) else "mpich"].detail
    announce("opening the RDMA port")
    _add_rdma(facts, backends["verbs"])
    announce("loading NCCL")
    _add_gpus(facts, backends["cuda"])
    return facts


def _add_limits(facts: Facts) -> None:
    kinds = (resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK)
    facts.file_size_limit, facts.open_file_limit, facts.memlock_limit = (
        None if soft == resource.RLIM_INFINITY else soft
        for soft, _ in map(resource.getrlimit, kinds)
    )
    if os.access("/dev/shm", os.W_OK):
        facts.shm_size, _, facts.shm_free = shutil.disk_usage("/dev/shm")


def _add_interfaces(facts: Facts) -> None:
    with contextlib.suppress(OSError):
        boot = _read(Path("/proc/sys/kernel/random/boot_id"))
        facts.identity = f"{boot} {os.readlink('/proc/self/ns/net')}"
    interfaces = sorted(psutil.net_if_stats().items())
    facts.mtus = {name: state.mtu for name, state in interfaces}
    facts.interfaces_down = [name for name, state in interfaces if not state.isup]


def _add_rdma(facts: Facts, verbs: _core.BackendInfo) -> None:
    facts.rdma_devices = sorted(path.name for path in Path("/sys/class/infiniband").glob("*"))
    if not verbs.available:
        facts.rdma_problem = verbs.detail if facts.rdma_devices else ""
        return
    facts.rdma_ports = verbs.detail
    # A job of one rank chooses the port and the GID, and locks memory, as any job would.
    import roundel.numpy as rd

    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        os.environ.update(environment.rendezvous(1), ROUNDEL_RANK="0")
        os.environ.update(
            ROUNDEL_TRANSPORT="verbs", ROUNDEL_LOG_LEVEL="info", ROUNDEL_LOG_FILE=log.name
        )
        try:
            rd.init()
            rd.shutdown()
        except ValueError as error:
            facts.rdma_problem = re.sub(r"^.*?on rank 0 \(.*?\), ", "", str(error))
        if choice := re.search(r"(\S+): chosen (\(.*\))", log.read()):
            facts.rdma_choice = f"{choice[1]} {choice[2]}"


def _add_gpus(facts: Facts, cuda: _core.BackendInfo) -> None:
    facts.gpus_on_bus = sum(
        _read(device / "vendor") == NVIDIA_VENDOR
        and _read(device / "class").startswith(DISPLAY_CLASS)
        for device in Path("/sys/bus/pci/devices").glob("*")
    )
    facts.gpus = len(list(Path("/dev").glob("nvidia[0-9]*")))
    facts.driver = _read(Path("/sys/module/nvidia/version"))
    facts.has_cuda_module = cuda.built
    facts.cuda, facts.cuda_problem = (cuda.detail, "") if cuda.available else ("", cuda.detail)
    modules = ("nvidia_peermem", "nv_peer_mem")
    facts.has_peer_memory = any(Path("/sys/module", name).exists() for name in modules)
    if facts.gpus:
        facts.nccl = _nccl_version()


def _nccl_version() -> str:
    """Of the copy that a job would use: the one that PyTorch brings, or else the system's."""
    name = "libnccl.so.2"
    brought = (Path(folder, "nvidia/nccl/lib", name) for folder in sys.path)
    code = ctypes.c_int()
    try:
        library = ctypes.CDLL(str(next(filter(Path.exists, brought), name)))
    except OSError:
        return ""
    library.ncclGetVersion(ctypes.byref(code))
    major, rest = divmod(code.value, 1000 if code.value < 10000 else 10000)
    return f"{major}.{rest // 100}.{rest % 100}"


def _version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""

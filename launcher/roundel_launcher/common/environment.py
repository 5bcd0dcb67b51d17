"""Which variables the ranks get."""

import contextlib
import fnmatch
import os
import secrets
from pathlib import Path

from roundel import _core
from roundel_launcher.common.errors import LaunchError

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
IDENTITY_VARIABLES = (
    *("ROUNDEL_RANK", "ROUNDEL_SIZE", "ROUNDEL_RENDEZVOUS"),
    *("ROUNDEL_SECRET", "ROUNDEL_SECRET_FILE", "ROUNDEL_LAUNCHER"),
    *("ROUNDEL_ELASTIC", "ROUNDEL_SLOT", "ROUNDEL_JOB", "_ROUNDEL_RANK_PID"),
)
HOROVOD_RANK_VARIABLES = """
    HOROVOD_RANK HOROVOD_SIZE HOROVOD_LOCAL_RANK HOROVOD_LOCAL_SIZE HOROVOD_CROSS_RANK
    HOROVOD_CROSS_SIZE HOROVOD_HOSTNAME HOROVOD_GLOO_RENDEZVOUS_ADDR HOROVOD_GLOO_RENDEZVOUS_PORT
"""
# From a torchrun around this launcher. With them, ranks would look for its store.
TORCHRUN_VARIABLES = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE")
# horovodrun has their flags too, and takes whole numbers that are out of Roundel's range.
LENIENT_SETTINGS = ("ROUNDEL_CACHE_CAPACITY", "ROUNDEL_START_TIMEOUT")
# The launcher reads these from the environment, so their HOROVOD_ twins are copied into them.
LAUNCHER_SETTINGS = ("ROUNDEL_IFACE", "ROUNDEL_START_TIMEOUT")
# What describes this machine, this login or this process's place in another job.
HOST_SPECIFIC = """
    HOME USER LOGNAME SHELL MAIL HOST HOSTNAME TMPDIR OLDPWD SHLVL _ BASH_FUNC_* SSH_* KRB5CCNAME
    DISPLAY WAYLAND_DISPLAY XAUTHORITY XDG_RUNTIME_DIR XDG_SESSION_* DBUS_* TMUX* STY
    *_VISIBLE_DEVICES ROUNDEL_HOST_ID NCCL_HOSTID SLURM_* SLURMD_* PMI_* OMPI_COMM_WORLD_*
"""


def prepare(flags: dict[str, str]) -> None:
    """Put the flags' values into this process's environment, and check all settings."""
    undo_locale_coercion()
    os.environ.update(flags)
    for name in (*IDENTITY_VARIABLES, *HOROVOD_RANK_VARIABLES.split(), *TORCHRUN_VARIABLES):
        os.environ.pop(name, None)
    _reconcile_with_horovod(flags)
    for setting in _core.settings():
        if setting.problem:
            raise LaunchError(setting.problem)
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    os.environ["PWD"] = _working_directory()


def set_job_id() -> None:
    """Give the job its id, which is new even inside another job."""
    os.environ["ROUNDEL_JOB"] = secrets.token_hex(4)


def adopt(variables: dict[str, str]) -> None:
    """Take the launcher's variables into this process, on another host."""
    undo_locale_coercion()
    os.environ.update({name: value for name, value in variables.items() if name})


def parse(block: bytes) -> dict[str, str]:
    """Read an environment as /proc shows it."""
    entries = (os.fsdecode(entry).partition("=") for entry in block.split(b"\0"))
    return {name: value for name, equals, value in entries if equals}


def undo_locale_coercion() -> None:
    """In the C locale, Python sets LC_CTYPE as it starts. The ranks must not inherit that."""
    if os.environ.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8"):
        given = parse(Path("/proc/self/environ").read_bytes()).get("LC_CTYPE")
        del os.environ["LC_CTYPE"]
        os.environ.update({} if given is None else {"LC_CTYPE": given})


def logs_info() -> bool:
    (level,) = (s.value for s in _core.settings() if s.name == "ROUNDEL_LOG_LEVEL")
    return level.lower() in ("trace", "debug", "info")


def serves_torch_distributed() -> bool:
    (value,) = (s.value for s in _core.settings() if s.name == "ROUNDEL_SERVE_TORCH_DISTRIBUTED")
    return bool(int(value))


def forwarded() -> dict[str, str]:
    patterns = HOST_SPECIFIC.split()
    return {
        name: value
        for name, value in os.environ.items()
        if not any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
    }


def thread_counts(cores: int, ranks: int) -> dict[str, str]:
    if any(name in os.environ for name in THREAD_VARIABLES):
        return {}
    return dict.fromkeys(THREAD_VARIABLES, str(max(1, cores // ranks)))


def rendezvous(size: int, address: str = "") -> dict[str, str]:
    """How ranks find each other without MPI. On one host they need no address, only a name."""
    return {
        "ROUNDEL_SIZE": str(size),
        "ROUNDEL_RENDEZVOUS": address or secrets.token_hex(16),
        "ROUNDEL_SECRET": secrets.token_hex(16),
    }


def _reconcile_with_horovod(flags: dict[str, str]) -> None:
    """Horovod's variables are not converted here, so that a program can still change them."""
    for setting in _core.settings():
        name = setting.name
        if setting.problem and name in LENIENT_SETTINGS and flags.get(name, "").isdecimal():
            os.environ[name.replace("ROUNDEL", "HOROVOD")] = os.environ.pop(name)
    for variable in _core.horovod_variables():
        if variable.gives and variable.name in flags and variable.setting not in flags:
            os.environ.pop(variable.setting, None)  # A flag beats a variable.
        if variable.gives and variable.setting in LAUNCHER_SETTINGS:
            os.environ[variable.setting] = os.environ.get(variable.setting) or variable.gives


def _working_directory() -> str:
    """With links unresolved, since a link or an automounter may lead elsewhere on other hosts."""
    with contextlib.suppress(OSError):
        if os.path.isabs(known := os.environ.get("PWD", "")) and os.path.samefile(known, "."):
            return known
    try:
        return os.getcwd()
    except OSError as error:
        raise LaunchError(f"cannot find the working directory: {error.strerror}") from None

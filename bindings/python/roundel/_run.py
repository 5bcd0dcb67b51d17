"""Starts a job from Python."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

Result = TypeVar("Result")
PathName = str | os.PathLike[str]


def run(
    func: Callable[..., Result],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: PathName | None = None,
    host_discovery_script: PathName | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: PathName | None = None,
    disable_cache: bool | None = None,
    output_filename: PathName | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Sequence[str] | None = None,
    executable: PathName | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Result]:
    """Call `func(*args, **kwargs)` on each rank of a new job, and return the results by rank.

    `func` calls `init` itself. It travels by cloudpickle, as do its arguments and results, so the
    hosts need no shared files. What the ranks print appears on `sys.stdout` and `sys.stderr`. Of an
    elastic job, the results are those of the ranks that it had at its end.

    `executable` is the ranks' Python. The other arguments are the flags of `roundel run`, and
    `np`, `min_np`, `max_np` and `network_interface` are older names for four of them. A bad one is
    a ValueError. If a rank fails, the RuntimeError names it, and has its exception as the cause.
    """
    from roundel_launcher.api import caller

    if not callable(func):
        raise TypeError(f"func must be a function, not {func!r}")
    size = num_proc if np is None else np
    interfaces = network_interfaces or network_interface
    values = {
        "--num-proc": size,
        "--min-np": min_num_proc or min_np,
        "--max-np": max_num_proc or max_np,
        "--slots-per-host": slots,
        "--reset-limit": reset_limit,
        "--hosts": hosts or None,
        "--hostfile": _absolute(hostfile),
        "--host-discovery-script": _from_here(host_discovery_script),
        "--start-timeout": start_timeout,
        "--ssh-port": ssh_port,
        "--ssh-identity-file": _absolute(ssh_identity_file),
        "--mpi-args": mpi_args,
        "--iface": interfaces if isinstance(interfaces, str | None) else ",".join(interfaces),
    }
    switches = {
        "--disable-cache": disable_cache,
        "--verbose": verbose,
        "--gloo": use_gloo,
        "--mpi": use_mpi,
    }
    flags = [f"{flag}={value}" for flag, value in values.items() if value is not None]
    flags += [flag for flag, is_on in switches.items() if is_on]
    if cooldown_range is not None:
        flags += ["--blacklist-cooldown-range", *map(str, cooldown_range)]
    call = caller.Call(func, tuple(args), dict(kwargs or {}))
    return caller.run(call, size, flags, executable, _absolute(output_filename))


def _from_here(script: PathName | None) -> str | None:
    """The launcher has another working directory. Text is a shell command, unless it is a file."""
    if script is None:
        return None
    if not isinstance(script, str) or os.path.isfile(script):
        script = shlex.quote(os.path.abspath(script))
    return f"cd {shlex.quote(os.getcwd())} || exit; {script}"


def _absolute(path: PathName | None) -> str | None:
    return os.path.abspath(os.path.expanduser(path)) if path else None

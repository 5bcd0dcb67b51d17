"""Starting, stopping and joining the default runtime."""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from roundel import _core, _process_sets, _store
from roundel._codes import PEER_LOST
from roundel._collectives.objects import allgather_object
from roundel._process_sets import ProcessSet, add_process_set, global_process_set
from roundel._runtime import exceptions, metrics

_starting = threading.Lock()
# True if torch.distributed started the runtime, and the program has not called `init`.
_is_only_for_c10d = False
# Callbacks that the frameworks register for their optimizers.
before_shutdown: list[Callable[[], object]] = []
after_shutdown: list[Callable[[], object]] = []
before_join: list[Callable[[], None]] = []
after_join: list[Callable[[], None]] = []


def init(
    comm: Sequence[int] | Any = None,
    process_sets: Sequence[ProcessSet | Sequence[int]] | str | None = None,
) -> None:
    """Connect to the job's other ranks. A second call does nothing.

    `comm` limits the job to an mpi4py communicator or a list of world ranks. `process_sets` lists
    the sets to register at once. Sets can always be added later, so Horovod's value "dynamic" is
    accepted and has no effect.
    """
    global _is_only_for_c10d
    sets = _sets_to_register(process_sets)
    was_only_for_c10d, _is_only_for_c10d = _is_only_for_c10d, False
    if was_only_for_c10d and _core.is_initialized():
        _register(sets)
    else:
        _start(comm, sets, {})


def init_for_c10d(settings: dict[str, str]) -> None:
    """Start the runtime for torch.distributed. `settings` replace a launcher's variables."""
    global _is_only_for_c10d
    _start(None, [], settings)
    _is_only_for_c10d = True


def shutdown_for_c10d() -> None:
    """Stop a runtime that torch.distributed started, unless the program has called `init` too."""
    if _is_only_for_c10d:
        shutdown()


def restart(settings: dict[str, str]) -> None:
    """Leave the job, and start the runtime again with the rendezvous that `settings` give."""
    shutdown()
    _start(None, [], settings)


def _start(comm: Any, sets: Sequence[ProcessSet], settings: dict[str, str]) -> None:
    with _starting:
        if _core.is_initialized():
            return
        if comm is None and "ROUNDEL_RANK" not in settings:
            settings = settings | _store.torchrun_settings(settings.get("ROUNDEL_START_TIMEOUT"))
        try:
            while not _try_start(comm, sets, settings):
                pass
        except _core.RoundelInternalError as error:
            raise ValueError(f"Roundel could not start: {error}") from None


def _try_start(comm: Any, sets: Sequence[ProcessSet], settings: dict[str, str]) -> bool:
    """Return False if an elastic job lost a rank before the process sets were registered."""
    _core.init(*_mpi_arguments(comm), settings)
    os.environ.update(_core.seat_variables())
    if _core.size() > 1:
        atexit.unregister(_delay_exit_after_lost_peer)
        atexit.register(_delay_exit_after_lost_peer)
        exceptions.report_uncaught()
    atexit.register(_shut_down_at_exit)
    metrics.start()
    _process_sets.register_global_set()
    global_process_set.mpi_comm = comm if hasattr(comm, "Get_group") else None
    try:
        _register(sets)
    except BaseException as error:
        is_elastic = _core.generation() >= 0
        shutdown()
        if is_elastic and exceptions.error_code_of(error) == PEER_LOST:
            return False
        raise
    return True


def join_next_generation(sets: Sequence[ProcessSet]) -> None:
    """Restart the runtime in the next generation of an elastic job.

    Raises `SystemExit` if the launcher removes this worker from the job.
    """
    # The state is about to be restored, so `shutdown` need not report aborted GPU collectives.
    with contextlib.suppress(_core.RoundelInternalError):
        _core.raise_if_gpu_aborted()
    shutdown()
    _start(None, sets, {})


def _sets_to_register(process_sets: Any) -> list[ProcessSet]:
    if isinstance(process_sets, str):
        if process_sets.lower() != "dynamic":
            raise ValueError(f"process_sets is {process_sets!r}, but must be a list or 'dynamic'")
        return []
    try:
        return [s if isinstance(s, ProcessSet) else ProcessSet(s) for s in process_sets or ()]
    except TypeError:
        raise ValueError(
            f"process_sets must be a list of ProcessSets or of rank lists, not {process_sets!r}"
        ) from None


def _delay_exit_after_lost_peer() -> None:
    """Let the rank that failed exit first, since launchers such as mpirun blame the first exit."""
    if "ROUNDEL_LAUNCHER" in os.environ:
        return  # Roundel's launcher is told the cause directly.
    if isinstance(getattr(sys, "last_value", None), _core.RoundelInternalError):
        time.sleep(1)


def _mpi_arguments(comm: Any) -> tuple[int, list[int]]:
    if hasattr(comm, "Get_group"):
        from mpi4py import MPI

        return MPI._addressof(comm), []
    return 0, [] if comm is None else list(comm)


def _register(process_sets: Sequence[ProcessSet]) -> None:
    for process_set in process_sets:
        if process_set.mpi_comm is None:
            add_process_set(process_set)
            continue
        # After a split, the ranks hold different communicators. Each becomes a set.
        comm = process_set.mpi_comm
        process_set.ranks = sorted(comm.allgather(_core.rank())) if comm else []
        for ranks in sorted({tuple(ranks) for ranks in allgather_object(process_set.ranks)}):
            if list(ranks) == global_process_set.ranks:
                process_set.process_set_id = 0
            elif ranks:
                add_process_set(process_set if list(ranks) == process_set.ranks else ranks)


def shutdown() -> None:
    """Leave the job. This also happens at exit. `init` may be called again afterwards."""
    atexit.unregister(_shut_down_at_exit)
    circumstance = exceptions.exception_in_progress()
    with contextlib.ExitStack() as stack:  # Each step runs even if an earlier one raises.
        for callback in reversed(after_shutdown):
            stack.callback(callback)
        stack.callback(_process_sets.forget_all)
        stack.callback(_core.shutdown, circumstance)
        stack.callback(metrics.stop)
        for callback in before_shutdown:
            callback()


def _shut_down_at_exit() -> None:
    # The program may have replaced Roundel's exception hook with its own.
    if (error := getattr(sys, "last_value", None)) is not None and error.__traceback__ is not None:
        exceptions.abort_because_of(error)
    shutdown()


def should_stop() -> bool:
    """Return whether any rank has received SIGTERM or SIGUSR1, so that a checkpoint is due.

    Every rank must call it once per step, and all get the same answer. After the first call, those
    signals no longer end the process.
    """
    return _core.should_stop()


def join(device: int = -1) -> int:
    """Wait until all ranks have joined, and return the rank that joined last.

    A rank calls it when it runs out of data. While it waits, the other ranks' reductions go on
    without its input. If its distributed optimizers have missed steps, it then receives the others'
    weights and optimizer state. `device` is the GPU to use if this rank has not used one yet.
    """
    for callback in before_join:
        callback()
    last = _core.join(device)
    for callback in after_join:
        callback()
    return last

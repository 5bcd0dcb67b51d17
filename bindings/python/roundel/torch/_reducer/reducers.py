"""The reducer of each process set, which follows `init`, `shutdown` and the set's registration."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from roundel import _core
from roundel._process_sets import ProcessSet, global_process_set, id_of
from roundel._runtime import lifecycle

if TYPE_CHECKING:
    from roundel.torch._reducer.client import ReducerClient

_reducers: dict[ProcessSet, "ProcessSetReducer"] = {}


class ProcessSetReducer:
    def __init__(self, process_set: ProcessSet) -> None:
        self.process_set = process_set
        self.native = _core.Reducer()
        # False if this rank has no peers to reduce with.
        self.is_active = False
        # By their numbers in `native`.
        self.clients: dict[int, ReducerClient] = {}
        # The topology that decides which int8 blocks this rank rounds.
        self.layout: list[int] = []
        self._optimizer_count = 0
        self._job: list[int] | None = None
        self._set_id: int | None = None

    def name_optimizer(self) -> str:
        self._optimizer_count += 1
        return f"optimizer{self._optimizer_count - 1}"

    def live_clients(self) -> Iterator["ReducerClient"]:
        """Yield the clients that have parameters.

        Garbage collection may remove them at any time.
        """
        return (client for client in list(self.clients.values()) if client.parameters)

    @contextlib.contextmanager
    def disconnected(self) -> Iterator[None]:
        """Disconnect briefly. Other ranks do not notice, if nothing was reduced since `init`."""
        self.native.disconnect()
        try:
            yield
        finally:
            self._job = None
            self.refresh()

    def refresh(self) -> None:
        set_id = self.process_set.process_set_id if _core.is_initialized() else None
        job = global_process_set.ranks  # Every init makes a new list.
        if job is self._job and set_id == self._set_id:
            return
        self._job, self._set_id = job, set_id
        self.native.disconnect()
        ranks = self.process_set.ranks or []
        self.is_active = set_id is not None and len(ranks) > 1 and _core.rank() in ranks
        if set_id is None:
            return
        if self.is_active:
            self.native.connect(set_id)
        topology = _core.rank(), _core.local_rank(), _core.local_size(), _core.size()
        self.layout = [*topology, _core.cross_size(), len(ranks)]
        for client in self.live_clients():
            client.on_init()


def reducer_of(process_set: ProcessSet) -> ProcessSetReducer:
    if id_of(process_set) == 0:
        process_set = global_process_set
    if process_set not in _reducers:
        _reducers[process_set] = ProcessSetReducer(process_set)
    return _reducers[process_set]


def all_reducers() -> list[ProcessSetReducer]:
    """Refresh and return the reducers. All ranks get the same order, since their calls block."""
    for reducer in _reducers.values():
        reducer.refresh()
    return sorted(_reducers.values(), key=lambda each: each.process_set.process_set_id or 0)


def _report_pending_nans() -> None:
    """A program that sees a NaN loss may exit before the next step reports the cause."""
    for client in (client for reducer in all_reducers() for client in reducer.live_clients()):
        with contextlib.suppress(RuntimeError):  # The GPU may have failed.
            client.nan_trace.report(waits=False)


lifecycle.after_shutdown += all_reducers, _report_pending_nans

"""Sends each commit to the ranks that wait in `join()`, since they may be the only survivors.

A rank in `join()` runs no Python until all ranks have joined. So the committing ranks briefly join
too, and broadcast the commit. The waiting ranks store it without touching their live state, and
then join again.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from roundel import _core
from roundel._codes import ALLREDUCE
from roundel._collectives.objects import allgather_object, broadcast_pickle
from roundel._runtime import lifecycle
from roundel.elastic._recovery import CommitId
from roundel.elastic._serialize import StatePickler
from roundel.elastic._state import State, commit_lock

_ANY_DEVICE = -1


class _JoinReason(NamedTuple):
    # The commit that this rank wants to broadcast, or None if its program has called `join`.
    commit_id: CommitId | None
    has_rejoined: bool


@contextlib.contextmanager
def sending_commits(state: State) -> Iterator[None]:
    def wait() -> None:
        _wait_for_all(state)

    def send() -> None:
        for callback in lifecycle.before_join:
            if callback is not wait:
                callback()
        _core.join(_ANY_DEVICE)
        _broadcast_commit(
            state, allgather_object(_JoinReason(state._saved_id, False), "elastic.joined")
        )

    lifecycle.before_join.append(wait)
    state._send_to_joined = send
    try:
        yield
    finally:
        state._send_to_joined = None
        lifecycle.before_join.remove(wait)


def _wait_for_all(state: State) -> None:
    has_rejoined = False
    while True:
        last = _core.join(_ANY_DEVICE)
        reasons = allgather_object(_JoinReason(None, has_rejoined), "elastic.joined")
        if all(reason.commit_id is None for reason in reasons):
            break
        _broadcast_commit(state, reasons)
        has_rejoined = True
    if reasons[last].has_rejoined:
        last = max(rank for rank, reason in enumerate(reasons) if not reason.has_rejoined)
    # The program's own `join` comes next, and must return the same last rank. This allreduce
    # returns only after all other ranks have joined, which makes this rank the last.
    if _core.rank() == last:
        dummy = np.zeros(1)
        _core.submit(ALLREDUCE, dummy, dummy, None, True, "elastic.last", 0)


def _broadcast_commit(state: State, reasons: list[_JoinReason]) -> None:
    source, commit_id = next(
        (rank, each.commit_id) for rank, each in enumerate(reasons) if each.commit_id is not None
    )
    data = broadcast_pickle(
        lambda file: StatePickler(file).dump(state._export()), source, "elastic.last_commit"
    )
    if reasons[_core.rank()].commit_id is None:
        with commit_lock:
            state._received = bytes(data)
            state._saved_id = state._prepared_id = commit_id
    allgather_object(None, "elastic.received")

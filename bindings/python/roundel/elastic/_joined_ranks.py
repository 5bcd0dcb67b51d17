"""Gives each commit to the ranks that are in `join()`, which may be the only ones to survive.

A rank in `join()` runs no Python until all have joined. So the ranks that commit join too, for a
moment, and the others then go back to waiting. Only their saved copy changes.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from roundel import _core
from roundel._codes import ALLREDUCE
from roundel._collectives.objects import allgather_object, broadcast_pickle
from roundel._runtime import lifecycle
from roundel.elastic._recovery import Mark
from roundel.elastic._serialize import StatePickler
from roundel.elastic._state import State, commit_lock

_ANY_DEVICE = -1


class _Arrival(NamedTuple):
    # The commit that the rank has come to hand out, or None if its program has called `join`.
    mark: Mark | None
    has_rejoined: bool


@contextlib.contextmanager
def sharing_commits(state: State) -> Iterator[None]:
    def wait() -> None:
        _wait_for_all(state)

    def hand_out() -> None:
        for callback in lifecycle.before_join:
            if callback is not wait:
                callback()
        _core.join(_ANY_DEVICE)
        _pass_on(state, allgather_object(_Arrival(state._saved_mark, False), "elastic.joined"))

    lifecycle.before_join.append(wait)
    state._share_with_joined = hand_out
    try:
        yield
    finally:
        state._share_with_joined = None
        lifecycle.before_join.remove(wait)


def _wait_for_all(state: State) -> None:
    has_rejoined = False
    while True:
        last = _core.join(_ANY_DEVICE)
        arrivals = allgather_object(_Arrival(None, has_rejoined), "elastic.joined")
        if all(arrival.mark is None for arrival in arrivals):
            break
        _pass_on(state, arrivals)
        has_rejoined = True
    if arrivals[last].has_rejoined:
        last = max(rank for rank, arrival in enumerate(arrivals) if not arrival.has_rejoined)
    # The program's own join follows, and must name the same rank. This allreduce returns once all
    # other ranks have joined, so this rank joins last.
    if _core.rank() == last:
        nothing = np.zeros(1)
        _core.submit(ALLREDUCE, nothing, nothing, None, True, "elastic.last", 0)


def _pass_on(state: State, arrivals: list[_Arrival]) -> None:
    source, mark = next((rank, a.mark) for rank, a in enumerate(arrivals) if a.mark is not None)
    data = broadcast_pickle(
        lambda file: StatePickler(file).dump(state._export()), source, "elastic.last_commit"
    )
    if arrivals[_core.rank()].mark is None:
        with commit_lock:
            state._received = bytes(data)
            state._saved_mark = state._prepared_mark = mark
    allgather_object(None, "elastic.received")

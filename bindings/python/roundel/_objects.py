"""Collectives on any Python object that cloudpickle can store."""

import itertools
import pickle
from typing import Any

import cloudpickle
import numpy as np

from roundel import _core
from roundel._codes import ALLGATHER
from roundel._process_sets import ProcessSet, global_process_set, id_of


def _exchange(obj: Any, name: str | None, process_set: ProcessSet) -> list[memoryview]:
    """Every member's pickle. One that cannot be made is an error on all, not a hang."""
    problem = None
    try:
        data = cloudpickle.dumps((obj, None))
    except Exception as error:
        problem = error
        data = pickle.dumps((None, f"rank {_core.rank()} cannot pickle its object: {error!r}"))
    (joined,), (sizes,) = _core.submit(
        ALLGATHER,
        np.frombuffer(data, np.uint8),
        None,
        lambda *parts: parts,
        True,
        name,
        id_of(process_set),
    )
    if problem is not None:
        raise problem
    ends = itertools.accumulate(sizes)
    return [joined.data[end - size : end] for end, size in zip(ends, sizes, strict=True)]


def _load(data: memoryview) -> Any:
    obj, problem = pickle.loads(data)
    if problem is not None:
        raise _core.RoundelInternalError(problem)
    return obj


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's `obj` on every rank."""
    is_root = _core.rank() == root_rank
    ranks = process_set.ranks or []
    if root_rank not in ranks:
        raise ValueError(
            f"the root, rank {root_rank}, is not among the process set's ranks {ranks}"
        )
    # Every rank says whom it takes for the root, so that a disagreement is an error on all.
    parts = _exchange((root_rank, obj if is_root else None), name, process_set)
    said = {rank: _load(part) for rank, part in zip(ranks, parts, strict=True) if part}
    for rank, (root, _) in said.items():
        if root != root_rank:
            raise _core.RoundelInternalError(
                f"ranks disagree on broadcast_object {name or ''!r}: the root is {root_rank} "
                f"on rank {_core.rank()}, but {root} on rank {rank}"
            )
    if root_rank not in said:
        raise _core.RoundelInternalError(
            f"broadcast_object needs rank {root_rank}, which has joined"
        )
    return obj if is_root else said[root_rank][1]


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Return every rank's `obj`, in rank order. A rank that has joined gives None."""
    return [_load(part) if part else None for part in _exchange(obj, name, process_set)]

"""Collectives on any Python object that cloudpickle can serialize."""

import io
import itertools
import pickle
import struct
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np

from roundel import _core
from roundel._codes import ALLGATHER
from roundel._pickling import Pickler
from roundel._process_sets import ProcessSet, global_process_set, id_of

# The root that the sender was given, and whether an error message follows instead of a pickle.
_HEADER = struct.Struct("<i?")
_NO_ROOT = -1

Dump = Callable[[IO[bytes]], object]


class _Message(NamedTuple):
    root: int
    has_failed: bool
    data: memoryview


def _exchange(
    dump: Dump, root: int, name: str | None, process_set: ProcessSet
) -> list[_Message | None]:
    """Allgather the members' messages, with None for a rank that has joined.

    If one rank cannot pickle its object, all ranks raise.
    """
    problem, file = None, io.BytesIO()
    file.write(_HEADER.pack(root, False))
    try:
        dump(file)
    except Exception as error:
        problem, text = error, f"rank {_core.rank()} cannot pickle its object: {error!r}"
        file = io.BytesIO(_HEADER.pack(root, True) + text.encode(errors="backslashreplace"))
    (gathered,), (sizes,) = _core.submit(
        ALLGATHER,
        np.frombuffer(file.getvalue(), np.uint8),
        None,
        lambda *parts: parts,
        True,
        name,
        id_of(process_set),
    )
    if problem is not None:
        raise problem
    ends = itertools.accumulate(sizes)
    parts = [_parse(gathered.data[end - size : end]) for end, size in zip(ends, sizes, strict=True)]
    for part in filter(None, parts):
        if part.has_failed:
            raise _core.RoundelInternalError(bytes(part.data).decode())
    return parts


def _parse(data: memoryview) -> _Message | None:
    if not data:
        return None
    root, has_failed = _HEADER.unpack_from(data)
    return _Message(root, has_failed, data[_HEADER.size :])


def broadcast_pickle(
    dump: Dump, root_rank: int, name: str | None, process_set: ProcessSet = global_process_set
) -> memoryview:
    """Call `dump` on the root only, and return what it wrote on every rank."""
    ranks = process_set.ranks or []
    is_root = _core.rank() == root_rank
    if root_rank not in ranks:
        raise ValueError(
            f"the root, rank {root_rank}, is not among the process set's ranks {ranks}"
        )
    # This is an allgather, so that every rank notices if the ranks name different roots.
    parts = _exchange(dump if is_root else lambda _: None, root_rank, name, process_set)
    for rank, part in zip(ranks, parts, strict=True):
        if part is not None and part.root != root_rank:
            theirs = "none" if part.root == _NO_ROOT else part.root
            raise _core.RoundelInternalError(
                f"ranks disagree on broadcast_object {name or ''!r}: the root is {root_rank} "
                f"on rank {_core.rank()}, but {theirs} on rank {rank}"
            )
    if (sent := parts[ranks.index(root_rank)]) is None:
        raise _core.RoundelInternalError(
            f"broadcast_object needs rank {root_rank}, which has joined"
        )
    return sent.data


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's `obj` on every rank. It may be anything that cloudpickle can serialize."""
    data = broadcast_pickle(lambda file: Pickler(file).dump(obj), root_rank, name, process_set)
    return obj if _core.rank() == root_rank else pickle.loads(data)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Return a list of every rank's `obj`, in rank order, with None for a rank that has joined."""
    parts = _exchange(lambda file: Pickler(file).dump(obj), _NO_ROOT, name, process_set)
    if any(part and part.root != _NO_ROOT for part in parts):
        raise _core.RoundelInternalError(
            f"ranks disagree on {name or ''!r}: some call allgather_object, and others "
            "broadcast_object"
        )
    return [None if part is None else pickle.loads(part.data) for part in parts]

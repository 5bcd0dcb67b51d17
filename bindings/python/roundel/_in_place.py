"""Collectives that allocate nothing, and so serve any framework as they are.

A trailing underscore means in place. `_async` forms return a handle for `synchronize`.
"""

from collections.abc import Iterable
from typing import Any, TypeVar

from roundel._codes import ALLREDUCE, BARRIER, BROADCAST, RECEIVE, REDUCE, Average
from roundel._collectives.fast_path import fast_path
from roundel._collectives.framework import resolve_op
from roundel._core import submit
from roundel._process_sets import ProcessSet, global_process_set, id_of

T = TypeVar("T")


@fast_path(ALLREDUCE)
def allreduce_(
    tensor: T,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Replace the tensor with the reduction of all ranks' tensors."""
    result: T = submit(
        ALLREDUCE,
        tensor,
        tensor,
        tensor,
        True,
        name,
        id_of(process_set),
        resolve_op(average, op),
        prescale_factor,
        postscale_factor,
    )
    return result


@fast_path(ALLREDUCE)
def allreduce_async_(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `allreduce_`."""
    handle: int = submit(
        ALLREDUCE,
        tensor,
        tensor,
        tensor,
        False,
        name,
        id_of(process_set),
        resolve_op(average, op),
        prescale_factor,
        postscale_factor,
    )
    return handle


@fast_path(ALLREDUCE)
def grouped_allreduce_(
    tensors: Iterable[T],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> tuple[T, ...]:
    """`allreduce_` for tensors that are matched and completed together."""
    group = tuple(tensors)
    result: tuple[T, ...] = submit(
        ALLREDUCE,
        group,
        group,
        group,
        True,
        name,
        id_of(process_set),
        resolve_op(average, op),
        prescale_factor,
        postscale_factor,
    )
    return result


@fast_path(ALLREDUCE)
def grouped_allreduce_async_(
    tensors: Iterable[Any],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `grouped_allreduce_`."""
    group = tuple(tensors)
    handle: int = submit(
        ALLREDUCE,
        group,
        group,
        group,
        False,
        name,
        id_of(process_set),
        resolve_op(average, op),
        prescale_factor,
        postscale_factor,
    )
    return handle


@fast_path(BROADCAST)
def broadcast_(
    tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> T:
    """Replace the tensor with the root's."""
    result: T = submit(
        BROADCAST, tensor, tensor, tensor, True, name, id_of(process_set), root=root_rank
    )
    return result


@fast_path(BROADCAST)
def broadcast_async_(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `broadcast_`."""
    handle: int = submit(
        BROADCAST, tensor, tensor, tensor, False, name, id_of(process_set), root=root_rank
    )
    return handle


@fast_path(BROADCAST)
def grouped_broadcast_(
    tensors: Iterable[T],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> tuple[T, ...]:
    """`broadcast_` for tensors that are matched and completed together."""
    group = tuple(tensors)
    result: tuple[T, ...] = submit(
        BROADCAST, group, group, group, True, name, id_of(process_set), root=root_rank
    )
    return result


@fast_path(BROADCAST)
def grouped_broadcast_async_(
    tensors: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `grouped_broadcast_`."""
    group = tuple(tensors)
    handle: int = submit(
        BROADCAST, group, group, group, False, name, id_of(process_set), root=root_rank
    )
    return handle


@fast_path(REDUCE)
def reduce_(
    tensor: T,
    root_rank: int,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Replace the root's tensor with the reduction. The others stay as they are."""
    result: T = submit(
        REDUCE,
        tensor,
        tensor,
        tensor,
        True,
        name,
        id_of(process_set),
        op,
        prescale_factor,
        postscale_factor,
        root=root_rank,
    )
    return result


@fast_path(REDUCE)
def reduce_async_(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `reduce_`."""
    handle: int = submit(
        REDUCE,
        tensor,
        tensor,
        tensor,
        False,
        name,
        id_of(process_set),
        op,
        prescale_factor,
        postscale_factor,
        root=root_rank,
    )
    return handle


def receive(tensor: T, source_rank: int, name: str | None = None) -> T:
    """Fill the tensor with what another rank sends."""
    result: T = submit(RECEIVE, tensor, tensor, tensor, True, name, 0, root=source_rank)
    return result


def receive_async(tensor: Any, source_rank: int, name: str | None = None) -> int:
    """Start `receive`."""
    handle: int = submit(RECEIVE, tensor, tensor, tensor, False, name, 0, root=source_rank)
    return handle


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Return once every rank of the set has called it."""
    submit(BARRIER, (), (), None, True, None, id_of(process_set))

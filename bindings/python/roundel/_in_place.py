"""In-place collectives. They allocate nothing, so the same functions serve every framework."""

# What `submit` returns depends on its arguments, so only these signatures can give it a type.
# mypy: disable-error-code="no-any-return"

from collections.abc import Iterable
from typing import Any, TypeVar

from roundel._codes import ALLREDUCE, BARRIER, BROADCAST, RECEIVE, REDUCE, Average
from roundel._collectives.fast_path import async_form, fast_path, submit
from roundel._collectives.framework import resolve_op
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
    *,
    _waits: bool = True,
) -> T:
    """Reduce all ranks' tensors in place, and return the tensor. The default `op` is `Average`."""
    options = name, id_of(process_set), resolve_op(average, op), prescale_factor, postscale_factor
    return submit(ALLREDUCE, tensor, tensor, tensor, _waits, *options)


@fast_path(ALLREDUCE)
def grouped_allreduce_(
    tensors: Iterable[T],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    _waits: bool = True,
) -> tuple[T, ...]:
    """Run `allreduce_` on several tensors as one operation."""
    group = tuple(tensors)
    options = name, id_of(process_set), resolve_op(average, op), prescale_factor, postscale_factor
    return submit(ALLREDUCE, group, group, group, _waits, *options)


@fast_path(BROADCAST)
def broadcast_(
    tensor: T,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    _waits: bool = True,
) -> T:
    """Overwrite the tensor with the root's, and return it."""
    set_id = id_of(process_set)
    return submit(BROADCAST, tensor, tensor, tensor, _waits, name, set_id, root=root_rank)


@fast_path(BROADCAST)
def grouped_broadcast_(
    tensors: Iterable[T],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    _waits: bool = True,
) -> tuple[T, ...]:
    """Run `broadcast_` on several tensors as one operation."""
    group = tuple(tensors)
    return submit(BROADCAST, group, group, group, _waits, name, id_of(process_set), root=root_rank)


@fast_path(REDUCE)
def reduce_(
    tensor: T,
    root_rank: int,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    _waits: bool = True,
) -> T:
    """Overwrite the root's tensor with the reduction of all ranks' tensors.

    The other ranks' tensors do not change. Each rank returns its own tensor.
    """
    options = name, id_of(process_set), op, prescale_factor, postscale_factor
    return submit(REDUCE, tensor, tensor, tensor, _waits, *options, root=root_rank)


allreduce_async_ = async_form(allreduce_)
grouped_allreduce_async_ = async_form(grouped_allreduce_)
broadcast_async_ = async_form(broadcast_)
grouped_broadcast_async_ = async_form(grouped_broadcast_)
reduce_async_ = async_form(reduce_)


def receive(tensor: T, source_rank: int, name: str | None = None) -> T:
    """Overwrite the tensor with the one that another rank passes to `send`, and return it."""
    return submit(RECEIVE, tensor, tensor, tensor, True, name, 0, root=source_rank)


def receive_async(tensor: Any, source_rank: int, name: str | None = None) -> int:
    """Start `receive`, and return a handle for `synchronize`."""
    return submit(RECEIVE, tensor, tensor, tensor, False, name, 0, root=source_rank)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every rank of the process set has called it."""
    submit(BARRIER, (), (), None, True, None, id_of(process_set))

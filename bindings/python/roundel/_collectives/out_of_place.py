"""Collectives that return new tensors."""

# What `submit` returns depends on its arguments, so only these signatures can give it a type.
# mypy: disable-error-code="no-any-return"

from collections.abc import Iterable
from typing import Any, TypeVar

from roundel._codes import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    GATHER,
    REDUCE,
    REDUCESCATTER,
    SCATTER,
    SEND,
    Average,
)
from roundel._collectives.fast_path import async_form, fast_path, submit
from roundel._collectives.framework import Framework, resolve_op
from roundel._process_sets import ProcessSet, global_process_set

T = TypeVar("T")


def _one(tensor: Any) -> Any:
    """`Framework` takes a tuple for a group, but a tuple passed as `tensor` means one array."""
    return list(tensor) if isinstance(tensor, tuple) else tensor


class Collectives(Framework[T]):
    """Each framework's module exports these as bound methods."""

    @fast_path(ALLREDUCE)
    def allreduce(
        self,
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
        """Return the reduction of all ranks' tensors. The default `op` is `Average`."""
        reduction = resolve_op(average, op), prescale_factor, postscale_factor
        return self.elementwise(ALLREDUCE, _one(tensor), _waits, name, process_set, *reduction)

    @fast_path(ALLREDUCE)
    def grouped_allreduce(
        self,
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
        """Run `allreduce` on several tensors as one operation."""
        reduction = resolve_op(average, op), prescale_factor, postscale_factor
        return self.elementwise(ALLREDUCE, tuple(tensors), _waits, name, process_set, *reduction)

    @fast_path(ALLGATHER)
    def allgather(
        self,
        tensor: T,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        _waits: bool = True,
    ) -> T:
        """Concatenate all ranks' tensors in rank order, along a first dimension that may differ."""
        return self.by_rows(ALLGATHER, _one(tensor), _waits, name, process_set)

    @fast_path(ALLGATHER)
    def grouped_allgather(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        _waits: bool = True,
    ) -> tuple[T, ...]:
        """Run `allgather` on several tensors as one operation."""
        return self.by_rows(ALLGATHER, tuple(tensors), _waits, name, process_set)

    @fast_path(REDUCESCATTER)
    def reducescatter(
        self,
        tensor: T,
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        *,
        _waits: bool = True,
    ) -> T:
        """Reduce all ranks' tensors, and return this rank's share of the rows.

        If the rows do not divide evenly, the lowest ranks get one more each.
        """
        reduction = op, prescale_factor, postscale_factor
        return self.elementwise(REDUCESCATTER, _one(tensor), _waits, name, process_set, *reduction)

    @fast_path(REDUCESCATTER)
    def grouped_reducescatter(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        *,
        _waits: bool = True,
    ) -> tuple[T, ...]:
        """Run `reducescatter` on several tensors as one operation."""
        group, reduction = tuple(tensors), (op, prescale_factor, postscale_factor)
        return self.elementwise(REDUCESCATTER, group, _waits, name, process_set, *reduction)

    @fast_path(BROADCAST)
    def broadcast(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        _waits: bool = True,
    ) -> T:
        """Return a copy of the root's tensor."""
        return self.elementwise(BROADCAST, _one(tensor), _waits, name, process_set, root=root_rank)

    @fast_path(ALLTOALL)
    def alltoall(
        self,
        tensor: T,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        _waits: bool = True,
    ) -> Any:
        """Send `splits[i]` rows to the set's i-th rank, and return the rows received.

        Without `splits`, the rows are divided evenly. With them, the result is a pair: the rows,
        and how many came from each rank.
        """
        is_pair = splits is not None or not _waits
        return self.by_rows(ALLTOALL, _one(tensor), _waits, name, process_set, 0, splits, is_pair)

    @fast_path(REDUCE)
    def reduce(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        op: int = Average,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        *,
        _waits: bool = True,
    ) -> T | None:
        """Return the reduction of all ranks' tensors on the root, and None on the other ranks."""
        options = name, process_set, op, prescale_factor, postscale_factor
        return self.elementwise(REDUCE, _one(tensor), _waits, *options, root=root_rank)

    @fast_path(GATHER)
    def gather(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        _waits: bool = True,
    ) -> T | None:
        """Return all ranks' rows in rank order on the root, and None on the other ranks."""
        return self.by_rows(GATHER, _one(tensor), _waits, name, process_set, root_rank)

    @fast_path(SCATTER)
    def scatter(
        self,
        tensor: T,
        root_rank: int,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        _waits: bool = True,
    ) -> T:
        """Divide the root's rows among the ranks, and return this rank's share.

        The set's i-th rank gets `splits[i]` rows, or an even share without `splits`. The other
        ranks' tensors give only the dtype and the shape of a row.
        """
        return self.by_rows(SCATTER, _one(tensor), _waits, name, process_set, root_rank, splits)

    allreduce_async = async_form(allreduce)
    grouped_allreduce_async = async_form(grouped_allreduce)
    allgather_async = async_form(allgather)
    grouped_allgather_async = async_form(grouped_allgather)
    reducescatter_async = async_form(reducescatter)
    grouped_reducescatter_async = async_form(grouped_reducescatter)
    broadcast_async = async_form(broadcast)
    alltoall_async = async_form(alltoall, "The result is always the pair of rows and splits.")
    reduce_async = async_form(reduce)
    gather_async = async_form(gather)
    scatter_async = async_form(scatter)

    def send(self, tensor: T, destination_rank: int, name: str | None = None) -> None:
        """Send the tensor to another rank, which must call `receive`."""
        self._send(tensor, destination_rank, name, True)

    def send_async(self, tensor: T, destination_rank: int, name: str | None = None) -> int:
        """Start `send`, and return a handle for `synchronize`."""
        return self._send(tensor, destination_rank, name, False)

    def _send(self, tensor: T, peer: int, name: str | None, waits: bool) -> Any:
        return submit(SEND, self.readable(tensor), None, lambda *_: None, waits, name, 0, root=peer)

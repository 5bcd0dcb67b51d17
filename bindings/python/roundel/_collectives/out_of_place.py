"""Collectives that return new tensors. `_async` forms return a handle for `synchronize`."""

from collections.abc import Iterable
from typing import Any, TypeVar

from roundel import _codes as codes
from roundel._codes import Average
from roundel._collectives.fast_path import fast_path
from roundel._collectives.framework import Framework, resolve_op
from roundel._core import submit
from roundel._process_sets import ProcessSet, global_process_set

T = TypeVar("T")


def _one(tensor: Any) -> Any:
    """Below this class a tuple is a group, but a program that passes one means an array."""
    return list(tensor) if isinstance(tensor, tuple) else tensor


class Collectives(Framework[T]):
    """A framework's module exports these as bound methods."""

    @fast_path(codes.ALLREDUCE)
    def allreduce(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """The reduction of all ranks' tensors."""
        result: T = self.elementwise(
            codes.ALLREDUCE,
            _one(tensor),
            True,
            name,
            process_set,
            resolve_op(average, op),
            prescale_factor,
            postscale_factor,
        )
        return result

    @fast_path(codes.ALLREDUCE)
    def allreduce_async(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `allreduce`."""
        handle: int = self.elementwise(
            codes.ALLREDUCE,
            _one(tensor),
            False,
            name,
            process_set,
            resolve_op(average, op),
            prescale_factor,
            postscale_factor,
        )
        return handle

    @fast_path(codes.ALLREDUCE)
    def grouped_allreduce(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> tuple[T, ...]:
        """`allreduce` for tensors that are matched and completed together."""
        result: tuple[T, ...] = self.elementwise(
            codes.ALLREDUCE,
            tuple(tensors),
            True,
            name,
            process_set,
            resolve_op(average, op),
            prescale_factor,
            postscale_factor,
        )
        return result

    @fast_path(codes.ALLREDUCE)
    def grouped_allreduce_async(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `grouped_allreduce`."""
        handle: int = self.elementwise(
            codes.ALLREDUCE,
            tuple(tensors),
            False,
            name,
            process_set,
            resolve_op(average, op),
            prescale_factor,
            postscale_factor,
        )
        return handle

    @fast_path(codes.ALLGATHER)
    def allgather(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """All ranks' rows, in rank order. Their numbers may differ."""
        result: T = self.by_rows(codes.ALLGATHER, _one(tensor), True, name, process_set)
        return result

    @fast_path(codes.ALLGATHER)
    def allgather_async(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Start `allgather`."""
        handle: int = self.by_rows(codes.ALLGATHER, _one(tensor), False, name, process_set)
        return handle

    @fast_path(codes.ALLGATHER)
    def grouped_allgather(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> tuple[T, ...]:
        """`allgather` for tensors that are matched and completed together."""
        result: tuple[T, ...] = self.by_rows(
            codes.ALLGATHER, tuple(tensors), True, name, process_set
        )
        return result

    @fast_path(codes.ALLGATHER)
    def grouped_allgather_async(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `grouped_allgather`."""
        handle: int = self.by_rows(codes.ALLGATHER, tuple(tensors), False, name, process_set)
        return handle

    @fast_path(codes.REDUCESCATTER)
    def reducescatter(
        self,
        tensor: T,
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> T:
        """This rank's share of the reduction's rows. Low ranks get the odd ones."""
        result: T = self.elementwise(
            codes.REDUCESCATTER,
            _one(tensor),
            True,
            name,
            process_set,
            op,
            prescale_factor,
            postscale_factor,
        )
        return result

    @fast_path(codes.REDUCESCATTER)
    def reducescatter_async(
        self,
        tensor: T,
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Start `reducescatter`."""
        handle: int = self.elementwise(
            codes.REDUCESCATTER,
            _one(tensor),
            False,
            name,
            process_set,
            op,
            prescale_factor,
            postscale_factor,
        )
        return handle

    @fast_path(codes.REDUCESCATTER)
    def grouped_reducescatter(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> tuple[T, ...]:
        """`reducescatter` for tensors that are matched and completed together."""
        result: tuple[T, ...] = self.elementwise(
            codes.REDUCESCATTER,
            tuple(tensors),
            True,
            name,
            process_set,
            op,
            prescale_factor,
            postscale_factor,
        )
        return result

    @fast_path(codes.REDUCESCATTER)
    def grouped_reducescatter_async(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Start `grouped_reducescatter`."""
        handle: int = self.elementwise(
            codes.REDUCESCATTER,
            tuple(tensors),
            False,
            name,
            process_set,
            op,
            prescale_factor,
            postscale_factor,
        )
        return handle

    @fast_path(codes.BROADCAST)
    def broadcast(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """A copy of the root's tensor."""
        result: T = self.elementwise(
            codes.BROADCAST, _one(tensor), True, name, process_set, root=root_rank
        )
        return result

    @fast_path(codes.BROADCAST)
    def broadcast_async(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `broadcast`."""
        handle: int = self.elementwise(
            codes.BROADCAST, _one(tensor), False, name, process_set, root=root_rank
        )
        return handle

    @fast_path(codes.ALLTOALL)
    def alltoall(
        self,
        tensor: T,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        """Send `splits[i]` rows to member i. With splits, also return how many came from each."""
        result: Any = self.by_rows(
            codes.ALLTOALL,
            _one(tensor),
            True,
            name,
            process_set,
            splits=splits,
            with_splits=splits is not None,
        )
        return result

    @fast_path(codes.ALLTOALL)
    def alltoall_async(
        self,
        tensor: T,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `alltoall`. Its value always includes the received splits."""
        handle: int = self.by_rows(
            codes.ALLTOALL, _one(tensor), False, name, process_set, splits=splits, with_splits=True
        )
        return handle

    @fast_path(codes.REDUCE)
    def reduce(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        op: int = Average,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T | None:
        """The reduction on the root, and None elsewhere."""
        result: T | None = self.elementwise(
            codes.REDUCE,
            _one(tensor),
            True,
            name,
            process_set,
            op,
            prescale_factor,
            postscale_factor,
            root=root_rank,
        )
        return result

    @fast_path(codes.REDUCE)
    def reduce_async(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        op: int = Average,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `reduce`."""
        handle: int = self.elementwise(
            codes.REDUCE,
            _one(tensor),
            False,
            name,
            process_set,
            op,
            prescale_factor,
            postscale_factor,
            root=root_rank,
        )
        return handle

    @fast_path(codes.GATHER)
    def gather(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T | None:
        """All ranks' rows on the root, and None elsewhere."""
        result: T | None = self.by_rows(
            codes.GATHER, _one(tensor), True, name, process_set, root_rank
        )
        return result

    @fast_path(codes.GATHER)
    def gather_async(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `gather`."""
        handle: int = self.by_rows(codes.GATHER, _one(tensor), False, name, process_set, root_rank)
        return handle

    @fast_path(codes.SCATTER)
    def scatter(
        self,
        tensor: T,
        root_rank: int,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """This rank's share of the root's rows. Other ranks pass a tensor with rows like them."""
        result: T = self.by_rows(
            codes.SCATTER, _one(tensor), True, name, process_set, root_rank, splits
        )
        return result

    @fast_path(codes.SCATTER)
    def scatter_async(
        self,
        tensor: T,
        root_rank: int,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `scatter`."""
        handle: int = self.by_rows(
            codes.SCATTER, _one(tensor), False, name, process_set, root_rank, splits
        )
        return handle

    def send(self, tensor: T, destination_rank: int, name: str | None = None) -> None:
        """Give the tensor to a rank, which must `receive` it."""
        self._send(tensor, destination_rank, name, True)

    def send_async(self, tensor: T, destination_rank: int, name: str | None = None) -> int:
        """Start `send`."""
        handle: int = self._send(tensor, destination_rank, name, False)
        return handle

    def _send(self, tensor: T, peer: int, name: str | None, waits: bool) -> Any:
        return submit(
            codes.SEND, self.readable(tensor), None, lambda *_: None, waits, name, 0, root=peer
        )

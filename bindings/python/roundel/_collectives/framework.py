"""What the collectives of all frameworks have in common."""

import operator
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from roundel import _codes as codes
from roundel import _core
from roundel._codes import UNCOMPRESSED, Average, Sum
from roundel._core import submit
from roundel._process_sets import ProcessSet, id_of, rank_and_size_in

T = TypeVar("T")
# For each operand: what the runtime allocated, and how many rows came from each member.
Outputs = list[T | None]
Splits = list[list[int]]


def resolve_op(average: bool | None, op: int | None) -> int:
    if average is None:
        return Average if op is None else op
    # NumPy's is named bool_ before version 2.
    if type(average).__name__ not in ("bool", "bool_"):
        keyword = "a name as name=..." if isinstance(average, str) else "an op as op=..."
        raise ValueError(
            f"average, the second argument, must be a bool or None, not {average!r}; pass {keyword}"
        )
    if op is not None:
        raise ValueError("give either op or average, not both")
    warnings.warn("average is deprecated; pass op instead", DeprecationWarning, stacklevel=3)
    return Average if average else Sum


def split_list(splits: Any) -> list[int] | None:
    if splits is None:
        return None
    try:
        rows = [
            operator.index(s) for s in (splits.tolist() if hasattr(splits, "tolist") else splits)
        ]
    except TypeError:
        raise ValueError(f"splits must be a flat list of integers, not {splits!r}") from None
    if not rows or max(map(abs, rows)) >= 2**63:
        raise ValueError(f"splits must hold a row count for each rank, not {rows}")
    return rows


def _each(function: Any, tensors: Any) -> Any:
    return tuple(map(function, tensors)) if isinstance(tensors, tuple) else function(tensors)


class Framework(ABC, Generic[T]):
    """Submits collectives. A subclass says how to make its framework's tensors."""

    # The fast path then calls `readable` only for tensors that may need it.
    is_torch = False

    @abstractmethod
    def readable(self, tensor: T) -> T:
        """The tensor in a form whose memory holds its values."""

    @abstractmethod
    def empty_like(self, tensor: T, /) -> T:
        """A new tensor like another, with its memory layout."""

    @abstractmethod
    def empty(self, like: T, shape: list[int]) -> T:
        """A new dense tensor with another's dtype and device."""

    @abstractmethod
    def adopt(self, output: T) -> T:
        """Make the framework's own tensor of one on the runtime's memory."""

    @abstractmethod
    def row_counts(self, counts: list[int]) -> T:
        """The received splits, as a tensor."""

    def elementwise(
        self,
        collective: int,
        tensors: Any,
        waits: bool,
        name: str | None,
        process_set: ProcessSet,
        op: int = Sum,
        prescale: float = 1.0,
        postscale: float = 1.0,
        compression: int = UNCOMPRESSED,
        root: int = 0,
    ) -> Any:
        """Run a collective out of place, on one tensor or on a tuple of them."""
        inputs = _each(self.readable, tensors)
        outputs = _each(
            self.share_allocator(process_set)
            if collective == codes.REDUCESCATTER
            else self.empty_like,
            inputs,
        )
        result = None if collective == codes.REDUCE and root != _core.rank() else outputs
        return submit(
            collective,
            inputs,
            outputs,
            result,
            waits,
            name,
            id_of(process_set),
            op,
            prescale,
            postscale,
            compression,
            root,
        )

    def share_allocator(self, process_set: ProcessSet) -> Callable[[Any], T]:
        """Makes the output of a reducescatter, given its input."""
        rank, size = rank_and_size_in(process_set)

        def allocate(tensor: Any) -> T:
            if not (shape := [*tensor.shape]):
                return self.empty_like(tensor)  # The runtime says what is wrong with it.
            rows, odd = divmod(shape[0], size)
            shape[0] = rows + (rank < odd)
            return self.empty(tensor, shape)

        return allocate

    def by_rows(
        self,
        collective: int,
        tensors: Any,
        waits: bool,
        name: str | None,
        process_set: ProcessSet,
        root: int = 0,
        splits: Any = None,
        with_splits: bool = False,
    ) -> Any:
        """Run a collective whose output's size is known only once the ranks have met."""
        result: Callable[[Outputs[T], Splits], Any]
        if isinstance(tensors, tuple):
            result = self._adopt_group_with_splits if with_splits else self.adopt_group
        else:
            result = self.adopt_with_splits if with_splits else self.adopt_one
        return submit(
            collective,
            _each(self.readable, tensors),
            None,
            result,
            waits,
            name,
            id_of(process_set),
            root=root,
            splits=split_list(splits),
        )

    def adopt_one(self, outputs: Outputs[T], _splits: Splits) -> T | None:
        return None if outputs[0] is None else self.adopt(outputs[0])

    def adopt_with_splits(self, outputs: Outputs[T], splits: Splits) -> tuple[T | None, T]:
        return self.adopt_one(outputs, splits), self.row_counts(splits[0])

    def adopt_group(self, outputs: Outputs[T], _splits: Splits) -> tuple[T | None, ...]:
        return tuple(None if output is None else self.adopt(output) for output in outputs)

    def _adopt_group_with_splits(self, outputs: Outputs[T], splits: Splits) -> tuple[Any, Splits]:
        return self.adopt_group(outputs, splits), splits

"""The arithmetic of `set_batch_weight`.

Each pass's gradient is multiplied by its weight as autograd makes it. The weights are averaged
with the buckets, and the averaged gradients are then divided by that.
"""

import math
import numbers
import weakref
from collections.abc import Callable
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from roundel import _core
from roundel._codes import ALLREDUCE, Max
from roundel._process_sets import ProcessSet, id_of

_BAD_WEIGHT = "the batch's weight must be finite and not negative"


class BatchWeights:
    def __init__(
        self,
        process_set: ProcessSet,
        find_device: Callable[[], torch.device],
        has_float16: Callable[[], bool],
    ) -> None:
        self._process_set = process_set
        self._find_device, self._has_float16 = find_device, has_float16
        self.was_ever_set = False
        # Weights count in multiples of this, where a number of tokens would overflow float16.
        self._unit: float | None = None
        # The weight of the passes that `.grad` is the mean of.
        self._total: Tensor | None = None
        # One of those gradients, and its version, which shows if the program has written to them.
        self._witness: Callable[[], Tensor | None] = lambda: None
        self._witness_version = 0
        # A total on its way from the GPU, to be checked once it is there.
        self._unchecked: tuple[Tensor, Any] | None = None

    def prepare(self, items: Any) -> tuple[Tensor, Tensor | float, Tensor | None]:
        """The weight to reduce, the factor for the gradients, and whether to zero them first."""
        is_tensor = isinstance(items, Tensor)
        if isinstance(items, bool) or not (
            items.numel() == 1 and not items.is_complex()
            if is_tensor
            else isinstance(items, numbers.Real)
        ):
            raise ValueError(f"the batch's weight must be one real number, not {items!r}")
        self.raise_if_invalid()
        self.was_ever_set, device = True, self._find_device()
        if is_tensor and is_on_device(items, device):
            return self._prepare_on_device(items.detach().reshape(()).to(device, torch.float64))
        count = float(items.detach() if is_tensor else items)
        if not 0 <= count < math.inf:
            raise ValueError(f"{_BAD_WEIGHT}, but is {count}")
        factor = count / self._unit_for(count)
        weight = torch.full((), factor, dtype=torch.float64, device=device)
        return weight, factor, None if count else weight == 0

    def _prepare_on_device(self, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        is_valid = count.isfinite() & (count >= 0)
        factor = count.where(is_valid, 0) / self._unit_for(count)
        return factor.where(is_valid, math.nan), factor, factor == 0

    def _unit_for(self, count: float | Tensor) -> float:
        if self._unit is None:
            if not self._has_float16():
                self._unit = 1.0
            elif 0 < (first := float(count)) < math.inf:
                self._unit = 2.0 ** round(math.log2(first))
        return self._unit or 1.0

    def agree_on_unit(self, local_parts: list[Tensor]) -> None:
        """Until the first reduction, each rank counts in a unit of its own."""
        if not self._has_float16():
            return
        largest = torch.tensor(self._unit or 0.0, dtype=torch.float64, device="cpu")
        where = "optimizer.weight_unit", id_of(self._process_set)
        _core.submit(ALLREDUCE, largest, largest, None, True, *where, Max)
        own, self._unit = self._unit or 0.0, float(largest) or 1.0
        _multiply(local_parts, own / self._unit)

    def divide(self, sums: list[Tensor], means: list[Tensor], weight: Tensor) -> None:
        """Scale new weighted sums and earlier means, so that they add up to the mean of all."""
        earlier = self._earlier_weight(means)
        total = self._total = weight if earlier is None else earlier + weight
        inverse = total.reciprocal().where(total > 0, 0)
        _multiply(sums, inverse)
        if earlier is not None:
            _multiply(means, earlier * inverse)
        if means or sums:
            self._witness = weakref.ref((means or sums)[0])
        if total.is_cuda:
            copy = total.to("cpu", non_blocking=True)
            self._unchecked = copy, torch.cuda.current_stream(total.device).record_event()
        else:
            self._unchecked = total, None

    def _earlier_weight(self, means: list[Tensor]) -> Tensor | None:
        witness = self._witness()
        if self._total is None or not means:
            return None
        if witness is None or witness._version == self._witness_version:
            return self._total
        # The program has clipped them, or cleared them with `set_to_none=False`.
        norm = torch.stack([mean.norm().to(self._total) for mean in means]).sum()
        return self._total * (norm != 0)

    def end_reduction(self) -> None:
        if (witness := self._witness()) is not None:
            self._witness_version = witness._version

    def has_total(self) -> bool:
        """Whether a weighted pass has been reduced in this step."""
        return self._total is not None

    def restart(self) -> None:
        self._total = None

    def raise_if_invalid(self) -> None:
        """A weight on a GPU is checked without waiting for it. Its step has had zero gradients."""
        if self._unchecked is None:
            return
        total, event = self._unchecked
        if event is None or event.query():
            self._unchecked = None
            if total.isnan():
                raise ValueError(f"{_BAD_WEIGHT}, but a tensor that some rank gave was not")


def is_on_device(items: Tensor, device: torch.device) -> bool:
    """Whether reading the tensor would make the host wait, and is not needed."""
    return not items.is_cpu and device.type != "cpu"


def _multiply(tensors: list[Tensor], factor: Tensor | float) -> None:
    if not tensors:
        return
    if not isinstance(factor, Tensor) or factor.is_cpu:
        factor = float(factor)
    own = list(map(getattr, tensors, repeat("shard"), tensors))
    if any(map(attrgetter("is_sparse"), own)):  # Older releases refuse those in a list.
        for tensor in own:
            tensor.mul_(factor)
    else:
        torch._foreach_mul_(own, factor)

"""Decides which steps to skip for gradients that are not finite, alike on all ranks."""

import warnings
import weakref
from collections.abc import Iterable

from torch import Tensor

from roundel import _core
from roundel.torch._policy import is_finite
from roundel.torch._slot import Slot


class Skipper:
    """It needs no communication, since all ranks hold the same verdicts and the same gradients."""

    def __init__(self, limit: int) -> None:
        self.skipped = 0
        self._limit = limit
        self._in_a_row = 0
        # The gradient and its version at the last skip, as a GradScaler asks before `step` does.
        self._last: tuple[weakref.ref[Tensor], int] | None = None

    def must_skip(self, slots: Iterable[Slot], were_reduced: bool) -> bool:
        """Whether to skip the coming step. Raises if it is one too many."""
        # The backward pass starts with the last parameter, and spreads a NaN toward the first.
        for slot in reversed([slot for slot in slots if slot.verdict or not were_reduced]):
            gradient = slot.parameter.grad
            # The program may have cleared or repaired it since the verdict.
            if gradient is None or is_finite(gradient):
                continue
            last, self._last = self._last, (weakref.ref(gradient), gradient._version)
            if last is None or last[0]() is not gradient or last[1] != gradient._version:
                local = f"the gradient {slot.name!r} of rank {_core.rank()} holds a NaN or Inf"
                self._count(slot.verdict or local)
            return True
        return False

    def note_step(self) -> None:
        self._in_a_row = 0

    def _count(self, verdict: str) -> None:
        self.skipped += 1
        self._in_a_row += 1
        if self._in_a_row == self._limit:
            self._in_a_row = 0
            raise _core.NonFiniteError(
                f"{verdict}. That makes {self._limit} skipped in a row, which is the optimizer's "
                "skip_nonfinite"
            )
        if self._in_a_row == 1:
            warnings.warn(f"skipping a step, since {verdict}", RuntimeWarning, stacklevel=6)

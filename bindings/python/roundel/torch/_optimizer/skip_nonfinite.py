"""Decides which steps to skip for gradients that are not finite, alike on all ranks."""

import warnings

from roundel import _core
from roundel.torch._reducer import registry
from roundel.torch._reducer.client import is_finite
from roundel.torch._reducer.synchronizer import GradientSynchronizer


class NonFiniteSkipper:
    """It needs no communication, since all ranks hold the same findings and the same gradients."""

    def __init__(self, limit: int) -> None:
        self.skipped = 0
        self.in_a_row = 0
        self._limit = limit

    def must_skip(self, synchronizer: GradientSynchronizer) -> bool:
        """Whether to skip the coming step. Raises if it is one too many."""
        reason = next(
            filter(None, (client.non_finite_reason() for client in synchronizer.clients())), None
        )
        if reason is None and synchronizer.is_active:
            return False
        # The program may have cleared or repaired the gradients since the reason. The backward
        # pass starts with the last parameter, and spreads a NaN toward the first.
        for key, parameter in reversed(synchronizer.parameters.items()):
            if parameter.grad is not None and not is_finite(parameter.grad):
                name = f"{synchronizer.client.name}.{registry.registered[key].name}"
                local = f"the gradient {name!r} of rank {_core.rank()} holds a NaN or Inf"
                self._count(reason or local)
                return True
        return False

    def _count(self, reason: str) -> None:
        self.skipped += 1
        self.in_a_row += 1
        if self.in_a_row == self._limit:
            self.in_a_row = 0
            raise _core.NonFiniteError(
                f"{reason}. That makes {self._limit} skipped in a row, which is the optimizer's "
                "skip_nonfinite"
            )
        if self.in_a_row == 1:
            warnings.warn(f"skipping a step, since {reason}", RuntimeWarning, stacklevel=7)

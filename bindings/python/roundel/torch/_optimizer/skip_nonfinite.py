"""Decides which steps `skip_nonfinite` skips."""

import warnings

from roundel import _core
from roundel.torch._reducer import registry
from roundel.torch._reducer.client import is_finite
from roundel.torch._reducer.synchronizer import GradientSynchronizer


class NonFiniteSkipper:
    """It needs no communication, since all ranks have the same gradients and check results."""

    def __init__(self, limit: int) -> None:
        self.skipped = 0
        self.consecutive = 0
        self._limit = limit

    def must_skip(self, synchronizer: GradientSynchronizer) -> bool:
        """Return whether to skip the coming step. Raise if that reaches the limit."""
        reason = next(
            filter(None, (client.non_finite_reason() for client in synchronizer.clients())), None
        )
        if reason is None and synchronizer.is_active:
            return False
        # The program may have cleared or repaired the gradients since the reduction. Search from
        # the last parameter, since the backward pass spreads a NaN toward the first.
        for key, parameter in reversed(synchronizer.parameters.items()):
            if parameter.grad is not None and not is_finite(parameter.grad):
                name = f"{synchronizer.client.name}.{registry.registered[key].name}"
                local = f"the gradient {name!r} of rank {_core.rank()} holds a NaN or Inf"
                self._count(reason or local)
                return True
        return False

    def _count(self, reason: str) -> None:
        self.skipped += 1
        self.consecutive += 1
        if self.consecutive == self._limit:
            self.consecutive = 0
            raise _core.NonFiniteError(
                f"{reason}. That makes {self._limit} skipped in a row, which is the optimizer's "
                "skip_nonfinite"
            )
        if self.consecutive == 1:
            warnings.warn(f"skipping a step, since {reason}", RuntimeWarning, stacklevel=7)

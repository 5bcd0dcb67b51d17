"""How and when one optimizer's gradients are reduced."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from roundel._codes import ALLREDUCE, Average
from roundel._core import NonFiniteError, submit, synchronize
from roundel._process_sets import ProcessSet
from roundel.torch._residuals import Feedback, Residuals
from roundel.torch._sparse import sparse_allreduce_async
from roundel.torch.compression import Compression, _native_code

# The values of OnNonFinite that the optimizer uses.
AS_CONFIGURED, IGNORE, RAISE = 0, 1, 4

# A reduction's result, and why it is not finite, if that was checked and is so.
Landing = tuple[Tensor, str | None]
# The runtime's handle for a reduction in place, or a function that waits for the landing.
Pending = int | Callable[[], Landing]


@dataclass(eq=False, slots=True)
class Policy:
    # Whether a rank gets only its shard of each result.
    is_sharded: ClassVar[bool] = False

    process_set: ProcessSet
    op: int = Average
    compression: Any = Compression.none
    predivide: float = 1.0
    sparse_as_dense: bool = False
    waits_in_backward: bool = True
    passes_per_step: int = 1
    # As under Horovod, refuse more than `passes_per_step` passes between synchronizations.
    limits_passes: bool = False
    # With RAISE the reducer keeps the errors as verdicts, by which steps are skipped.
    on_non_finite: int = AS_CONFIGURED
    residuals: Residuals | None = None

    # Backward passes since the gradients were last used or cleared.
    passes: int = 0
    # The depth of `no_sync()`.
    holds: int = 0
    # Whether the running or next backward pass communicates. Stored, since every hook reads it.
    is_due: bool = True
    # Moves on whenever the gradients are used or cleared.
    epoch: int = 0

    def admit(self, parameter: Tensor, name: str) -> None:
        """Hear of a parameter whose gradient will be reduced under this name."""

    def count(self, passes: int = 0, holds: int = 0) -> None:
        self.passes += passes
        self.holds += holds
        self.is_due = not self.holds and self.passes + 1 >= self.passes_per_step

    def restart(self) -> None:
        self.epoch += 1
        self.count(passes=-self.passes)

    @property
    def skips_non_finite(self) -> bool:
        return self.on_non_finite == RAISE

    def start(self, gradient: Tensor, name: str, parameter: Tensor | None = None) -> Pending:
        """Start to reduce a gradient, in place unless it is sparse, with a parameter's residual."""
        if gradient.is_sparse:
            return self._start_sparse(gradient, name)
        code = _native_code(self.compression, gradient)
        if code is not None:
            feedback = None
            if self.residuals is not None and parameter is not None:
                feedback = self.residuals.feedback(parameter, gradient, self.epoch)
            return self._submit(gradient, name, code, feedback)
        probe = self._probe(gradient, name)
        compressed, context = self.compression.compress(gradient.detach())
        handle = self._submit(compressed, name, 0)

        def finish() -> Landing:
            before, after = _verdict_of(probe), _verdict_of(handle)
            with torch.no_grad():
                gradient.copy_(self.compression.decompress(compressed, context))
                if before:  # A compressor that quantizes would have hidden it.
                    gradient.fill_(torch.nan)
            if after and not before and probe is not None:
                after = f"{after}. The gradients were finite before they were compressed"
            return gradient, before or after

        return finish

    def _start_sparse(self, gradient: Tensor, name: str) -> Pending:
        probe = self._probe(gradient, name)
        get_result = sparse_allreduce_async(gradient, name, self.op, self.process_set)

        def finish() -> Landing:
            verdict, result = _verdict_of(probe), get_result()
            if self.skips_non_finite and not verdict and not is_finite(result):
                verdict = f"the sparse gradient {name!r} is finite on all ranks, but its sum is not"
            return result, verdict

        return finish

    def _probe(self, gradient: Tensor, name: str) -> int | None:
        """Have the runtime judge a gradient that it will not see, by one number made from it."""
        if not self.skips_non_finite:
            return None
        zero_or_nan = (_values_of(gradient) * 0).sum().abs().float()
        return self._submit(zero_or_nan, f"{name}.values", 0)

    def _submit(
        self, tensor: Tensor, name: str, code: int, feedback: Feedback | None = None
    ) -> int:
        set_id: Any = self.process_set.process_set_id
        scale = self.predivide
        # By position, since keywords are slower to match.
        handle: int = submit(
            ALLREDUCE, tensor, tensor, tensor, False, name, set_id, self.op, 1 / scale, scale, code,
            0, None, self.on_non_finite, feedback,
        )  # fmt: skip
        return handle


def wait(pending: Pending, gradient: Tensor) -> Landing:
    return (gradient, _verdict_of(pending)) if isinstance(pending, int) else pending()


def _verdict_of(handle: int | None) -> str | None:
    """Wait for a reduction in place. Its result is written even if it is not finite."""
    try:
        if handle is not None:
            synchronize(handle)
    except NonFiniteError as error:
        return str(error)
    return None


def is_finite(gradient: Tensor) -> bool:
    return bool(_values_of(gradient).isfinite().all())


def _values_of(gradient: Tensor) -> Tensor:
    return gradient.detach().coalesce().values() if gradient.is_sparse else gradient.detach()

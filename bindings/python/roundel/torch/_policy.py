"""How and when one optimizer's gradients are reduced."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from roundel._codes import ALLREDUCE, Average
from roundel._core import submit, synchronize
from roundel._process_sets import ProcessSet
from roundel.torch._sparse import sparse_allreduce_async
from roundel.torch.compression import Compression, _native_code

# The runtime's handle for a reduction in place, or a function that waits and returns the result.
Pending = int | Callable[[], Tensor]


@dataclass(eq=False, slots=True)
class Policy:
    process_set: ProcessSet
    op: int = Average
    compression: Any = Compression.none
    predivide: float = 1.0
    sparse_as_dense: bool = False
    waits_in_backward: bool = True
    passes_per_step: int = 1
    # As under Horovod, refuse more than `passes_per_step` passes between synchronizations.
    limits_passes: bool = False

    # Backward passes since the gradients were last used or cleared.
    passes: int = 0
    # The depth of `no_sync()`.
    holds: int = 0
    # Whether the running or next backward pass communicates. Stored, since every hook reads it.
    is_due: bool = True
    # Moves on whenever the gradients are used or cleared.
    epoch: int = 0

    def count(self, passes: int = 0, holds: int = 0) -> None:
        self.passes += passes
        self.holds += holds
        self.is_due = not self.holds and self.passes + 1 >= self.passes_per_step

    def restart(self) -> None:
        self.epoch += 1
        self.count(passes=-self.passes)

    def start(self, gradient: Tensor, name: str) -> Pending:
        """Start to reduce a gradient, in place unless it is sparse."""
        if gradient.is_sparse:
            return sparse_allreduce_async(gradient, name, self.op, self.process_set)
        code = _native_code(self.compression, gradient)
        if code is not None:
            return self._submit(gradient, name, code)
        compressed, context = self.compression.compress(gradient.detach())
        handle = self._submit(compressed, name, 0)

        def finish() -> Tensor:
            restored = self.compression.decompress(synchronize(handle), context)
            with torch.no_grad():
                return gradient.copy_(restored)

        return finish

    def _submit(self, tensor: Tensor, name: str, code: int) -> int:
        set_id: Any = self.process_set.process_set_id
        scale = self.predivide
        handle: int = submit(
            ALLREDUCE, tensor, tensor, tensor, False, name, set_id, self.op, 1 / scale, scale, code
        )
        return handle


def wait(pending: Pending) -> Tensor:
    result: Tensor = synchronize(pending) if isinstance(pending, int) else pending()
    return result

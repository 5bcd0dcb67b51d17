"""What an asynchronous collective returns."""

import datetime
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C._distributed_c10d import Work as TorchWork
from torch.futures import Future

from roundel.torch._uncompiled import uncompiled
from roundel.torch.distributed._futures import future_of
from roundel.torch.distributed._operations import Operation

# Before release 2.7, PyTorch frees the Python part of a Work that only C++ refers to. So the most
# recent ones are kept alive here until they are used.
_MAX_HELD = 64 if torch.__version__ < "2.7" else 0
_held: dict["Work", None] = {}


@uncompiled
class Work(TorchWork):
    def __init__(
        self, operations: Sequence[Operation], result: list[Tensor], seconds: float, peer: int = -1
    ) -> None:
        super().__init__()
        self._operations, self._result, self._seconds = operations, result, seconds
        self._peer = peer
        self._future: Future[list[Tensor]] | None = None
        if _MAX_HELD:
            _held[self] = None
            if len(_held) > _MAX_HELD:
                _held.pop(next(iter(_held)), None)

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """With no timeout, or a timeout of zero, the group's timeout applies."""
        _held.pop(self, None)
        for operation in self._operations:
            operation.wait(timeout.total_seconds() if timeout else self._seconds)
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return all(operation.is_completed() for operation in self._operations)

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except (RuntimeError, ValueError) as error:
            return error
        return None

    def get_future(self) -> Future[list[Tensor]]:
        _held.pop(self, None)
        if self._future is None:
            self._future = future_of(self._operations, self._result, self._seconds)
        return self._future

    def result(self) -> list[Tensor]:
        return self._result

    def source_rank(self) -> int:
        return self._peer

    _source_rank = source_rank


@uncompiled
class _Finished(Work):
    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return True


# What a blocking call returns.
FINISHED: Work = _Finished((), [], 0.0)

"""What a collective returns."""

import contextlib
import datetime
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import Work as TorchWork
from torch.futures import Future

from roundel.torch._uncompiled import uncompiled
from roundel.torch.distributed._completion import Promise, schedule_future, unwatch, watch
from roundel.torch.distributed._operations import Operation
from roundel.torch.distributed._profiling import ProfilerEvent

# The values of c10d's WorkResult.
_SUCCESS, _TIMEOUT, _COMM_ERROR = range(3)

# Before release 2.14, PyTorch may free the Python part of a Work that only C++ refers to. So the
# most recent ones are kept alive here until they are used, and the last used one a little longer.
_MAX_HELD = 64 if torch.__version__ < "2.14" else 0
_held: dict["Work", None] = {}
_last_used: list["Work"] = []


@uncompiled
class Work(TorchWork):
    def __init__(
        self,
        operations: Sequence[Operation],
        result: list[Tensor],
        seconds: float,
        event: ProfilerEvent | None = None,
    ) -> None:
        super().__init__()
        self._operations, self._result, self._seconds = operations, result, seconds
        self._event = event
        self._has_waited = False
        self._promises: list[Promise] = []
        self._future: Future[list[Tensor]] | None = None
        self._result_future: Future[int] | None = None
        if event is not None:
            watch(self._promise(None, lambda _error: event.end()))
        if _MAX_HELD:
            _held[self] = None
            if len(_held) > _MAX_HELD:
                _held.pop(next(iter(_held)), None)

    def _promise(
        self, seconds: float | None, deliver: Callable[[Exception | None], None]
    ) -> Promise:
        self._promises.append(promise := Promise(self._operations, seconds, deliver))
        return promise

    def _note_use(self) -> None:
        if _MAX_HELD:
            _held.pop(self, None)
            _last_used[:] = [self]

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """After a `timeout` of its own, it can be called again. The group's timeout cancels."""
        self._note_use()
        seconds = timeout.total_seconds() if timeout else self._seconds
        try:
            for operation in self._operations:
                operation.wait(seconds, cancels=not timeout)
        except (RuntimeError, ValueError) as error:
            if not timeout:
                for operation in self._operations:
                    operation.cancel(error)
            raise
        finally:
            if all(operation.is_finished for operation in self._operations):
                self._complete()
        return True

    def _complete(self) -> None:
        """Complete the futures and the profiler's event before `wait` returns."""
        self._has_waited = True
        for promise in self._promises:
            promise.fulfill()
            unwatch(promise)
        if self._event is not None:
            self._event.end()
        if self._future is not None:
            with contextlib.suppress(RuntimeError):  # Another thread may be completing it.
                self._future.wait()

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
        self._note_use()
        if self._future is None:
            devices: list[Any] = list({tensor.device for tensor in self._result if tensor.is_cuda})
            outcome: Future[Any] = Future(devices=devices)
            # C++ would treat an exception set from Python as a value, but sees one from `then`.
            self._future = outcome.then(_value_or_error)
            deliver = functools.partial(_set_outcome, outcome, self._result, self._event)
            promise = self._promise(self._seconds, deliver)
            promise.fulfill() if self._has_waited else schedule_future(promise)
        return self._future

    def get_future_result(self) -> Future[int]:
        """PyTorch's flight recorder calls it for every operation, so it wakes no thread."""
        if self._result_future is None:
            self._result_future = Future()
            deliver = functools.partial(_set_work_result, self._result_future, self._operations)
            promise = self._promise(None, deliver)
            promise.fulfill() if self._has_waited else watch(promise, wakes_thread=False)
        return self._result_future

    def result(self) -> list[Tensor]:
        return self._result

    def source_rank(self) -> int:
        return getattr(self._operations[0], "source", -1) if self._operations else -1

    _source_rank = source_rank


def _set_outcome(
    outcome: Future[Any], result: list[Tensor], event: ProfilerEvent | None, error: Exception | None
) -> None:
    if event is not None:
        event.end()  # The program may stop the profiler as soon as the future is complete.
    outcome.set_result(error or result)


def _value_or_error(future: Future[Any]) -> Any:
    if isinstance(value := future.value(), Exception):
        raise value
    return value


def _set_work_result(
    future: Future[int], operations: Sequence[Operation], error: Exception | None
) -> None:
    failure = _TIMEOUT if any(each.has_timed_out for each in operations) else _COMM_ERROR
    future.set_result(_SUCCESS if error is None else failure)


@uncompiled
class _Finished(Work):
    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return True


# What a blocking call returns.
FINISHED: Work = _Finished((), [], 0.0)
FINISHED._complete()

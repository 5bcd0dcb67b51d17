"""Completes futures in the background, since PyTorch waits for them without calling Roundel."""

import atexit
import contextlib
import os
import select
import threading
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from roundel import _codes as codes
from roundel.torch.distributed._operations import Operation

_THREAD_NAME = "roundel-futures"
_SECONDS_BETWEEN_DEADLINE_CHECKS = 0.2


class _ThisThread(threading.local):
    is_in_callback = False


_this_thread = _ThisThread()


class _Promise:
    def __init__(self, operations: Sequence[Operation], result: list[Tensor], seconds: float):
        self.operations = operations
        self._result, self._seconds = result, seconds
        self._deadline = time.monotonic() + seconds
        self._once = threading.Lock()
        devices: list[Any] = list({tensor.device for tensor in result if tensor.is_cuda})
        self._outcome: Future[Any] = Future(devices=devices)
        # C++ would treat an exception set from Python as a value, but sees one raised in `then`.
        self.future: Future[list[Tensor]] = self._outcome.then(_value_or_error)

    def fulfill(self) -> None:
        """Wait for the operations, and complete the future."""
        try:
            for operation in self.operations:
                operation.wait(self._seconds)
        except (RuntimeError, ValueError) as error:
            self._complete(error)
            raise
        self._complete(self._result)

    def fulfill_if_ready(self) -> bool:
        pending = [each for each in self.operations if not each.completion.is_over()]
        if not pending:
            with contextlib.suppress(RuntimeError, ValueError):  # The future holds the error.
                self.fulfill()
        elif time.monotonic() > self._deadline:
            self._complete(pending[0].timed_out(self._seconds))
        return self._once.locked()

    def _complete(self, outcome: list[Tensor] | Exception) -> None:
        if not self._once.acquire(blocking=False):
            return
        was_in_callback, _this_thread.is_in_callback = _this_thread.is_in_callback, True
        try:
            self._outcome.set_result(outcome)
        finally:
            _this_thread.is_in_callback = was_in_callback


def _value_or_error(future: Future[Any]) -> Any:
    if isinstance(value := future.value(), Exception):
        raise value
    return value


class _CompletionThread(threading.Thread):
    """Sleeps until the runtime reports that an operation with a future has completed."""

    def __init__(self) -> None:
        super().__init__(name=_THREAD_NAME, daemon=True)
        self._wakeup = os.eventfd(0)
        self._promises: dict[_Promise, None] = {}
        self._is_stopping = False
        self.start()
        atexit.register(self._shut_down)

    def _shut_down(self) -> None:
        """A daemon thread that is inside PyTorch when Python ends would abort the process."""
        self._is_stopping = True
        os.eventfd_write(self._wakeup, 1)
        self.join(timeout=1)

    def watch(self, promise: _Promise) -> None:
        self._promises[promise] = None
        for operation in promise.operations:
            operation.completion.report_to(self._wakeup)

    def run(self) -> None:
        poller = select.poll()
        poller.register(self._wakeup, select.POLLIN)
        while not self._is_stopping:
            if poller.poll(1000 * _SECONDS_BETWEEN_DEADLINE_CHECKS):
                os.eventfd_read(self._wakeup)
            self._fulfill_promises()

    def _fulfill_promises(self) -> None:
        # The program's callbacks may submit operations. Deadlock detection ignores threads named
        # "roundel-*", so change the name while they run.
        self.name = "future callbacks"
        for promise in list(self._promises):
            if promise.fulfill_if_ready():
                del self._promises[promise]
        self.name = _THREAD_NAME


_watcher: _CompletionThread | None = None
_watcher_lock = threading.Lock()


def _watch(promise: _Promise) -> None:
    global _watcher
    with _watcher_lock:
        if _watcher is None or not _watcher.is_alive():  # A forked child has no threads.
            _watcher = _CompletionThread()
    _watcher.watch(promise)


def future_of(
    operations: Sequence[Operation], result: list[Tensor], seconds: float
) -> Future[list[Tensor]]:
    promise = _Promise(operations, result, seconds)
    # A callback may wait for the future, which would block the only thread that completes futures.
    if _this_thread.is_in_callback or not operations:
        promise.fulfill()
        return promise.future
    _watch(promise)
    if torch._C._current_graph_task_id() >= 0 and operations[0].collective == codes.ALLREDUCE:
        # This runs just before DistributedDataParallel waits for its buckets. The caller then waits
        # inside Roundel, which saves a wake-up and lets a deadlock be diagnosed.
        torch.autograd.Variable._execution_engine.queue_callback(promise.fulfill)
    else:
        operations[0].is_completed()
    return promise.future

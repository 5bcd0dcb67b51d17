"""Completes futures, which PyTorch waits for without calling Roundel.

A future's callbacks may submit collectives, as PowerSGD's do, and those match by their order. So
inside `backward()`, where autograd submits too, futures complete at a point that is the same on all
ranks: when the pass ends, or when the program waits for a future. The collectives themselves still
overlap with the pass. Outside `backward()`, a thread completes each future as soon as it can.
"""

import atexit
import collections
import contextlib
import functools
import os
import select
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from roundel.torch.distributed._operations import Operation

_THREAD_NAME = "roundel-futures"
_SECONDS_BETWEEN_CHECKS = 0.2


class Promise:
    """Calls `deliver` once, with the operations' first error or with None, when they are over."""

    def __init__(
        self,
        operations: Sequence[Operation],
        seconds: float | None,
        deliver: Callable[[Exception | None], None],
    ) -> None:
        """If `seconds` pass first, the operations are cancelled."""
        self.operations, self._deliver = operations, deliver
        self._seconds = float("inf") if seconds is None else seconds
        self._deadline = time.monotonic() + self._seconds
        self._once = threading.Lock()

    def fulfill(self) -> Exception | None:
        """Wait for the operations, deliver the outcome, and return it."""
        outcome = None
        try:
            for operation in self.operations:
                operation.wait(self._seconds)
        except (RuntimeError, ValueError) as error:
            outcome = error
        if self._once.acquire(blocking=False):
            was_in_callback, _this_thread.is_in_callback = _this_thread.is_in_callback, True
            try:
                self._deliver(outcome)
            finally:
                _this_thread.is_in_callback = was_in_callback
        return outcome

    def fulfill_if_ready(self) -> bool:
        if time.monotonic() > self._deadline:
            for operation in self.operations:
                operation.time_out(self._seconds)
        if all(operation.is_over() for operation in self.operations):
            self.fulfill()
        return self._once.locked()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.is_in_callback = False
        # The promises that this thread has made in a backward pass, oldest first.
        self.deferred: collections.deque[Promise] = collections.deque()


_this_thread = _ThisThread()


class _CompletionThread(threading.Thread):
    """Sleeps until the runtime reports that an operation with a future has completed."""

    def __init__(self) -> None:
        super().__init__(name=_THREAD_NAME, daemon=True)
        self.wakeup = os.eventfd(0)
        self.promises: dict[Promise, None] = {}
        self._is_stopping = False
        self.start()
        atexit.register(self._shut_down)

    def _shut_down(self) -> None:
        """A daemon thread that is inside PyTorch when Python ends would abort the process."""
        self._is_stopping = True
        os.eventfd_write(self.wakeup, 1)
        self.join(timeout=1)

    def run(self) -> None:
        poller = select.poll()
        poller.register(self.wakeup, select.POLLIN)
        while not self._is_stopping:
            if poller.poll(1000 * _SECONDS_BETWEEN_CHECKS):
                os.eventfd_read(self.wakeup)
            self._fulfill_promises()

    def _fulfill_promises(self) -> None:
        # The program's callbacks may submit operations. Deadlock detection ignores threads named
        # "roundel-*", so change the name while they run.
        self.name = "future callbacks"
        for promise in list(self.promises):
            if promise.fulfill_if_ready():
                self.promises.pop(promise, None)
        self.name = _THREAD_NAME


_thread: _CompletionThread | None = None
_thread_lock = threading.Lock()


def watch(promise: Promise, is_urgent: bool = True) -> None:
    """Have the completion thread fulfill it. Unless it is urgent, that may be 0.2 s late."""
    global _thread
    with _thread_lock:
        if _thread is None or not _thread.is_alive():  # A forked child has no threads.
            _thread = _CompletionThread()
    _thread.promises[promise] = None
    if is_urgent:
        for operation in promise.operations:
            operation.completion.report_to(_thread.wakeup)


def unwatch(promise: Promise) -> None:
    if _thread is not None:
        _thread.promises.pop(promise, None)


def schedule_future(promise: Promise) -> None:
    """Decide when and on which thread a future completes, and so its callbacks run."""
    if _this_thread.is_in_callback:
        # The callback may wait for this future too, on the only thread that could complete it.
        promise.fulfill()
    elif torch._C._current_autograd_node() is not None:
        _defer(promise)
    elif all(operation.is_completed() for operation in promise.operations):
        promise.fulfill()
    else:
        watch(promise)


def _defer(promise: Promise) -> None:
    _fulfill_deferred_in_waits()
    deferred = _this_thread.deferred
    deferred.append(promise)

    def at_end_of_pass() -> None:
        if (error := _fulfill_all(deferred)) is not None:
            raise error

    # This runs before DDP waits for its buckets. The caller then waits inside Roundel, which saves
    # a wake-up and lets a deadlock be diagnosed.
    torch.autograd.Variable._execution_engine.queue_callback(at_end_of_pass)


def _fulfill_all(deferred: collections.deque[Promise]) -> Exception | None:
    first_error = None
    with contextlib.suppress(IndexError):
        while True:
            error = deferred.popleft().fulfill()
            first_error = first_error or error
    return first_error


@functools.cache
def _fulfill_deferred_in_waits() -> None:
    """A hook that waited for a deferred future would hang, and a future has no way to say so."""

    def after_deferred(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(future: Any) -> Any:
            if _this_thread.deferred and not _this_thread.is_in_callback:
                _fulfill_all(_this_thread.deferred)
            return method(future)

        return call

    future_type: Any = torch._C.Future
    future_type.wait = after_deferred(future_type.wait)
    future_type.done = after_deferred(future_type.done)

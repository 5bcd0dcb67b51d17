"""Submits calls to the runtime, and tracks those in flight."""

import collections
import contextlib
import threading

import torch
from torch import Tensor

from roundel import _codes as codes
from roundel._core import Completion, RoundelInternalError, poll, submit_within, synchronize_within
from roundel.torch.distributed._calls import Call

_NAMES = {
    codes.ALLREDUCE: "an allreduce",
    codes.ALLGATHER: "an allgather",
    codes.BROADCAST: "a broadcast",
    codes.ALLTOALL: "an alltoall",
    codes.REDUCESCATTER: "a reducescatter",
    codes.BARRIER: "a barrier",
    codes.REDUCE: "a reduce",
    codes.GATHER: "a gather",
    codes.SCATTER: "a scatter",
    codes.SEND: "a send to rank {}",
    codes.RECEIVE: "a receive from rank {}",
}


def _timed_out(collective: int, root: int, seconds: float) -> RoundelInternalError:
    return RoundelInternalError(
        f"{_NAMES[collective].format(root)} timed out after {seconds:g} s, and is still in flight"
    )


def run(call: Call, process_set: int, seconds: float) -> None:
    try:
        submit_within(seconds, None, process_set, *call)
    except TimeoutError:
        raise _timed_out(call.collective, call.root, seconds) from None


class Operation:
    """A call in flight. Any thread may finish it, any number of times."""

    def __init__(self, call: Call, process_set: int) -> None:
        _release_completed()
        self.collective, self._root, self.process_set = call.collective, call.root, process_set
        self.completion = Completion()
        self.is_finished = False
        self._handle = submit_within(0.0, self.completion, process_set, *call)
        self._lock = threading.Lock()
        self._error: Exception | None = None
        is_on_gpu = isinstance(call.input, Tensor) and call.input.is_cuda
        self._gpu = call.input.device if is_on_gpu else None
        self._done_event: torch.cuda.Event | None = None
        _started.append(self)

    def is_completed(self) -> bool:
        """Whether it has completed, on the GPU too. Polling starts one that waits to be batched."""
        if not self.is_finished:
            with contextlib.suppress(ValueError):  # Another thread has just finished it.
                poll(self._handle)
            self.finish_if_completed()
        return self.is_finished and (self._done_event is None or self._done_event.query())  # type: ignore[no-untyped-call]

    def wait(self, seconds: float) -> None:
        """Wait, and raise any error.

        For CUDA tensors, make the current stream wait for the result.
        """
        with self._lock:
            try:
                self._finish(seconds)
            except TimeoutError:
                raise self.timed_out(seconds) from None
        if self._error is not None:
            raise self._error
        if self._done_event is not None:
            torch.cuda.current_stream(self._gpu).wait_event(self._done_event)

    def finish_if_completed(self) -> None:
        if self.completion.is_over() and self._lock.acquire(blocking=False):
            try:
                self._finish(float("inf"))
            finally:
                self._lock.release()

    def abandon(self) -> None:
        """Fail it before the runtime stops, since its handle would be invalid in the next one."""
        self.finish_if_completed()
        if not self.is_finished:
            self._error = RoundelInternalError("the process group was destroyed")
            self.is_finished = True

    def timed_out(self, seconds: float) -> RoundelInternalError:
        return _timed_out(self.collective, self._root, seconds)

    def _finish(self, seconds: float) -> None:
        if self.is_finished:
            return
        try:
            synchronize_within(seconds, self._handle)
            if self._gpu is not None:
                self._done_event = torch.cuda.current_stream(self._gpu).record_event()
        except (RuntimeError, ValueError) as error:
            self._error = error
        self.is_finished = True


_started: collections.deque[Operation] = collections.deque()


def unfinished() -> list[Operation]:
    return [operation for operation in _started.copy() if not operation.is_finished]


def _release_completed() -> None:
    """Release the tensors of completed operations, since a program need not wait for them."""
    with contextlib.suppress(IndexError):
        for _ in range(2):  # Each new operation adds one, so checking two keeps up.
            operation = _started.popleft()
            operation.finish_if_completed()
            if not operation.is_finished:
                _started.append(operation)

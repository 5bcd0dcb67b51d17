"""Detects when a backward pass begins and ends, which takes autograd's private functions."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from roundel import _core
from roundel.torch._reducer import zero_gradients
from roundel.torch._reducer.reducers import all_reducers
from roundel.torch._uncompiled import uncompiled

current_task: Callable[[], int] = torch._C._current_graph_task_id
_current_node: Callable[[], Any] = torch._C._current_autograd_node
_queue_callback = torch.autograd.Variable._execution_engine.queue_callback


@uncompiled
def _on_backward_begin(first: Tensor) -> None:
    tracker.handle_deferred()
    tracker.track_current_task()
    for reducer in all_reducers():
        for client in reducer.live_clients():
            client.begin_pass()
            if client.parent is None:
                zero_gradients.drop_untouched(client.parameters.values())
        reducer.native.begin_pass(first)


def _on_backward_end(is_complete: bool) -> None:
    # Every reducer must finish its pass, even if an earlier one raises.
    errors = []
    for reducer in all_reducers():
        try:
            reducer.native.end_pass(is_complete)
        except BaseException as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _install_pre_hooks() -> None:
    for reducer in all_reducers():
        reducer.native.install_pre_hooks()


def _is_compiled() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return getattr(module, "in_compiled_autograd_region", False)


class BackwardTracker:
    """Calls `on_end(is_complete)` when the outermost backward pass returns or raises.

    The hooks call `track_current_task()` whenever they run in a new autograd task. `on_inner_end`
    is called when a nested pass has ended and the outer pass is not tracked yet.
    """

    def __init__(self, on_end: Callable[[bool], None], on_inner_end: Callable[[], None]) -> None:
        self._on_end, self._on_inner_end = on_end, on_inner_end
        self._is_between_tasks = False
        self._tracked: set[int] = set()
        self._deferred_error: BaseException | None = None

    def track_current_task(self) -> None:
        task = current_task()
        self._is_between_tasks = False
        if task not in self._tracked:
            self._tracked.add(task)
            _queue_callback(_TaskEndCallback(self, task, _is_compiled()))

    def handle_deferred(self) -> None:
        """End a pass that failed between two tasks, and raise an error left by a compiled pass."""
        if self._is_between_tasks and current_task() < 0:
            self._is_between_tasks = False
            self._on_end(False)
        error, self._deferred_error = self._deferred_error, None
        if error is not None:
            raise error

    def task_ended(self, task: int, is_complete: bool) -> None:
        self._tracked.discard(task)
        _core.forget_task()
        outer = _current_node() if is_complete else None
        if outer is None:
            self._on_end(is_complete)
        elif not self._tracked:
            self._is_between_tasks = True
            self._on_inner_end()
            self._track_outer_task(outer)

    def task_dropped(self, task: int, is_complete: bool) -> None:
        try:
            self.task_ended(task, is_complete)
        except BaseException as error:
            self._deferred_error = error

    def _track_outer_task(self, node: Any) -> None:
        """Track the outer pass, after a nested pass has run inside `node`.

        Reentrant checkpointing does that. A callback can be queued only on the running task, and
        the node's successors are the next places that are sure to run in the outer task.
        """

        def resume(_gradients: Any) -> None:
            for handle in handles:
                handle.remove()
            self.track_current_task()

        handles = [later.register_prehook(resume) for later, _ in node.next_functions if later]


class _TaskEndCallback:
    """Autograd calls this after a task that completes, but only destroys it after one that raises.

    Compiled autograd only destroys it in both cases, before `backward()` returns.
    """

    def __init__(self, tracker: BackwardTracker, task: int, is_compiled: bool) -> None:
        self._tracker, self._task, self._is_compiled = tracker, task, is_compiled
        self._is_called = False

    @uncompiled
    def __call__(self) -> None:
        self._is_called = True
        self._tracker.task_ended(self._task, True)

    @uncompiled
    def __del__(self) -> None:
        if not self._is_called:
            self._tracker.task_dropped(self._task, self._is_compiled and not _core.is_unwinding())


tracker = BackwardTracker(_on_backward_end, _install_pre_hooks)
_core.watch_tasks(_on_backward_begin)

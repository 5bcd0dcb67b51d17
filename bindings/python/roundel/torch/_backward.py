"""What only autograd's private functions can tell, above all when a backward pass is over."""

from collections.abc import Callable
from typing import Any

import torch

current_task: Callable[[], int] = torch._C._current_graph_task_id
_current_node: Callable[[], Any] = torch._C._current_autograd_node
_queue_callback = torch.autograd.Variable._execution_engine.queue_callback
# Old CPU-only builds cannot count, so there any memory may have a further user.
_storage_users: Callable[[int], int] = getattr(torch._C, "_storage_Use_Count", lambda _: 3)


def is_borrowed(gradient: torch.Tensor) -> bool:
    """Whether autograd may still read this gradient's memory as another tensor's.

    After `x + weight.view(...)`, it hands the weight the very memory that flows on to `x`. A view
    in `.grad` is different: the program has put it there, and wants it kept.
    """
    storage = gradient.untyped_storage()
    # Two users are the gradient and `storage`.
    return _storage_users(storage._cdata) > 2 and not gradient._is_view()


class BackwardWatch:
    """Calls `on_end(completed)` when the outermost backward pass returns or raises.

    A hook calls `arm()` unless `task == current_task()`.
    """

    def __init__(self, on_end: Callable[[bool], None]) -> None:
        self.task: int | None = None
        self._on_end = on_end
        self._armed: set[int] = set()

    def arm(self) -> None:
        self.task = task = current_task()
        if task not in self._armed:
            self._armed.add(task)
            _queue_callback(_End(self, task))

    def task_ended(self, task: int, completed: bool) -> None:
        self._armed.discard(task)
        self.task = None
        outer = _current_node() if completed else None
        if outer is None:
            self._on_end(completed)
        else:
            self._arm_after(outer)

    def _arm_after(self, node: Any) -> None:
        """Follow a pass that ran inside `node`, as a reentrant checkpoint's does, to the outer one.

        A callback can be queued only on the running task, and the node's successors are the next
        places that are sure to run in the outer one.
        """

        def resume(_gradients: Any) -> None:
            for handle in handles:
                handle.remove()
            self.arm()

        handles = [later.register_prehook(resume) for later, _ in node.next_functions if later]


class _End:
    """Autograd calls this after a task that completes, and only drops it after one that raises."""

    def __init__(self, watch: BackwardWatch, task: int) -> None:
        self._watch, self._task, self._called = watch, task, False

    def __call__(self) -> None:
        self._called = True
        self._watch.task_ended(self._task, True)

    def __del__(self) -> None:
        if not self._called:
            self._watch.task_ended(self._task, False)

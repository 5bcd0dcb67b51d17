"""Connects parameters to the reducer of their process set, through autograd's hooks."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from roundel._codes import Sum
from roundel._process_sets import ProcessSet, global_process_set, id_of
from roundel.torch._backward import BackwardWatch, current_task
from roundel.torch._policy import Policy
from roundel.torch._reducer import Reducer
from roundel.torch._sharded_gradient import ShardedGradient
from roundel.torch._slot import Slot

_reducers: dict[ProcessSet, Reducer] = {}
# By the parameter's id. However many optimizers hold a parameter, it is reduced once.
_hooked: dict[int, "_Hooks"] = {}
# Sums that are out of `.grad` while autograd makes the next contribution.
_set_aside: dict[Slot, Tensor] = {}


def reducer_of(process_set: ProcessSet) -> Reducer:
    if id_of(process_set) == 0:
        process_set = global_process_set
    if process_set not in _reducers:
        _reducers[process_set] = Reducer(process_set)
    return _reducers[process_set]


def attach(parameter: Tensor, name: str, policy: Policy, reducer: Reducer) -> None:
    """Reduce the parameter's gradient until `release`. The latest policy replaces earlier ones."""
    policy.admit(parameter, name)
    hooks = _Hooks(Slot(parameter, name, policy), reducer)
    earlier = _hooked.get(id(parameter))
    _hooked[id(parameter)] = hooks
    if earlier is not None:
        hooks.users += earlier.users
        earlier.remove()
    reducer.add(hooks.slot)


def release(parameter_ids: Iterable[int]) -> None:
    for key in parameter_ids:
        _hooked[key].users -= 1
        if not _hooked[key].users:
            _hooked.pop(key).remove()


def slots_of(parameter_ids: Iterable[int]) -> list[Slot]:
    return [_hooked[key].slot for key in parameter_ids]


def abandon_steps() -> None:
    """Forget every gradient and count of passes, which a rank that is new to the job lacks."""
    for reducer in _reducers.values():
        reducer.refresh()
        reducer.unsent.clear()
    for slot in slots_of(list(_hooked)):
        slot.passes, slot.verdict = 0, None
        slot.policy.restart()
        gradient = slot.parameter.grad
        # A view is of a buffer through which the program reads its gradients.
        is_view = gradient is not None and gradient._is_view()
        slot.parameter.grad = gradient.zero_() if gradient is not None and is_view else None


class _Hooks:
    def __init__(self, slot: Slot, reducer: Reducer) -> None:
        self.slot = slot
        self.users = 1
        self._reducer = reducer
        self._after = self._register(slot.parameter.register_post_accumulate_grad_hook, self._added)
        self._all_after: Any = self._after.hooks_dict_ref()
        self._before: RemovableHandle | None = None
        if slot.policy.op == Sum or slot.policy.is_sharded:
            self.guard()

    def guard(self) -> None:
        """Also run before autograd adds to the gradient. The usual loop does without this."""
        if self._before is None:
            self._before = self._register(self.slot.parameter.register_hook, self._adding)

    def _register(self, register: Callable[..., Any], hook: Callable[..., None]) -> RemovableHandle:
        # PyTorch refuses hooks on a frozen parameter, but keeps them for when it is unfrozen.
        parameter = self.slot.parameter
        requires_grad, parameter.requires_grad = parameter.requires_grad, True
        handle: RemovableHandle = register(hook)
        parameter.requires_grad = requires_grad
        return handle

    def remove(self) -> None:
        self._after.remove()
        if self._before is not None:
            self._before.remove()
        if self.slot.shown is not None:
            self.slot.parameter.grad = None
        self._reducer.retire(self.slot)

    def _adding(self, _contribution: Tensor) -> None:
        # This also runs under torch.autograd.grad, where nothing is added in the end.
        if _watch.task != current_task():
            _begin()
        slot, reducer = self.slot, self._reducer
        try:
            slot.hide()
        except RuntimeError:
            reducer.drop_changed()
            raise
        if isinstance(slot.parameter.grad, ShardedGradient):
            _set_aside[slot], slot.parameter.grad = slot.parameter.grad, None
        elif slot.policy.op == Sum and reducer.is_active and not reducer.is_leader:
            total = slot.parameter.grad
            if total is not None and slot not in reducer.unsent and slot.holds_result():
                _set_aside[slot], slot.parameter.grad = total, None

    def _added(self, _parameter: Tensor) -> None:
        if _watch.task != current_task():
            _begin()
        slot, reducer = self.slot, self._reducer
        if not reducer.is_active:
            return
        if _set_aside and slot in _set_aside and slot.parameter.grad is not None:
            earlier = _set_aside.pop(slot)
            if isinstance(earlier, ShardedGradient):
                slot.parameter.grad = earlier.add_to(slot.parameter.grad)
            elif earlier._is_view():  # Of a buffer through which the program reads its gradients.
                slot.parameter.grad = earlier.copy_(slot.parameter.grad)
        policy = slot.policy
        reducer.reached.add(policy)
        if slot.flights and slot.has_wanted_flight():
            slot.repeats = policy.waits_in_backward
            reducer.unsent[slot] = None
        elif not policy.is_due or slot.repeats or len(self._all_after) > 1:
            # In the last case, a hook of the program's may yet read or change the gradient.
            reducer.unsent[slot] = None
        elif not slot.group:
            reducer.send(slot)
        else:
            reducer.unsent[slot] = None
            if all(member in reducer.unsent for member in slot.group):
                for member in slot.group:
                    reducer.send(member)
        if policy.limits_passes:
            slot.count_pass()


def _begin() -> None:
    for reducer in _reducers.values():
        reducer.refresh()
    _watch.arm()


def _end(completed: bool) -> None:
    while _set_aside:
        slot, total = _set_aside.popitem()
        slot.parameter.grad = total
    # In one order on all ranks, since a round blocks.
    active = [reducer for reducer in _reducers.values() if reducer.is_active]
    for reducer in sorted(active, key=lambda reducer: reducer.process_set.process_set_id or 0):
        try:
            reducer.end_backward(completed)
        finally:
            for slot in reducer.flying:
                if slot.shown is not None:
                    _hooked[id(slot.parameter)].guard()


_watch = BackwardWatch(_end)

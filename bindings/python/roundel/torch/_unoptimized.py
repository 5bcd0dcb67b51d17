"""Parameters that are in `named_parameters`, but not in the optimizer.

Their gradients stay local, and cost no traffic. But `clip_grad_norm_(model.parameters())` would mix
them into each rank's norm, so it has them reduced, unless another optimizer holds them.
"""

import gc
from collections.abc import Iterable
from itertools import chain
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from roundel.torch import _hooks
from roundel.torch._policy import Policy
from roundel.torch._set_reducer import all_reducers


def attach(named: Iterable[tuple[Tensor, str]], policy: Policy) -> None:
    global _is_watching
    for parameter, name in named:
        if id(parameter) not in _hooks.attached:
            _hooks.attach(parameter, name, policy)
    if policy.parameters and not _is_watching:
        _is_watching = True
        register_optimizer_step_pre_hook(_leave_to)


def are_clipped_along(policy: Policy, clipping: FrameType) -> bool:
    """Whether that frame takes one norm of their gradients and the optimizer's."""
    assert policy.beside is not None
    listed = clipping.f_locals.get("tensors", clipping.f_locals.get("grads", ()))
    own = (parameter.grad for parameter in policy.beside.parameters.values())
    if not isinstance(listed, list) or set(map(id, listed)).isdisjoint(map(id, own)):
        return False
    if not policy.shows_placeholders:
        # An optimizer that has yet to take its first step can be found in no other way.
        for candidate in gc.get_objects():
            if issubclass(type(candidate), Optimizer):
                _leave_to(candidate)
        policy.configure(shows_placeholders=True)
    return bool(policy.parameters)


def _leave_to(optimizer: Optimizer, *_step_arguments: Any) -> None:
    """Let go of those that this optimizer holds, since they are local on purpose."""
    for reducer in all_reducers():
        for policy in reducer.live_policies():
            if policy.beside is not None:
                groups = getattr(optimizer, "param_groups", ())
                held = map(id, chain.from_iterable(group["params"] for group in groups))
                taken = set(map(id, policy.parameters.values())).intersection(held)
                _hooks.detach(_hooks.attached[key].parameter for key in taken)


_is_watching = False

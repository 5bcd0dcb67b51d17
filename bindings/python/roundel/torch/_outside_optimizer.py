"""Parameters that are in `named_parameters`, but not in the optimizer.

Their gradients stay local, and cost no traffic. But `clip_grad_norm_(model.parameters())` would mix
them into each rank's norm, so it has them reduced, unless another optimizer holds them.
"""

import gc
from collections.abc import Iterable
from types import FrameType

from torch import Tensor
from torch.optim import Optimizer

from roundel.torch import _hooks
from roundel.torch._policy import Policy


def attach(named: Iterable[tuple[Tensor, str]], policy: Policy) -> None:
    for parameter, name in named:
        if id(parameter) not in _hooks.attached:
            _hooks.attach(parameter, name, policy)


def are_clipped_along(policy: Policy, clipping: FrameType) -> bool:
    """Whether that frame takes one norm of their gradients and the optimizer's."""
    assert policy.parent is not None
    listed = clipping.f_locals.get("tensors", clipping.f_locals.get("grads", ()))
    own = (parameter.grad for parameter in policy.parent.parameters.values())
    if not isinstance(listed, list) or set(map(id, listed)).isdisjoint(map(id, own)):
        return False
    if not policy.shows_placeholders:
        release_those_of_other_optimizers()
        policy.configure(shows_placeholders=True)
    return bool(policy.parameters)


def release_those_of_other_optimizers() -> None:
    """An optimizer that has yet to take its first step can be found in no other way."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), Optimizer):
            release_parameters_of(candidate)


def release_parameters_of(optimizer: Optimizer) -> None:
    """They are local on purpose."""
    _hooks.detach(each.parameter for each in _hooks.attachments_of(optimizer) if each.policy.parent)

"""Parameters that are in `named_parameters`, but not in the optimizer.

Their gradients stay local, and cost no traffic. But `clip_grad_norm_(model.parameters())` would mix
them into each rank's norm, so it has them reduced, unless another optimizer holds them.
"""

import functools
import gc
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from roundel.torch._reducer import registry
from roundel.torch._reducer.client import Policy
from roundel.torch._uncompiled import uncompiled

# The policies of each one's parameters, and the generation of `_hooks` at which they were found.
_policies: weakref.WeakKeyDictionary[Optimizer, tuple[int, list[Policy]]]
_policies = weakref.WeakKeyDictionary()


def attach(named: Iterable[tuple[Tensor, str]], policy: Policy) -> None:
    for parameter, name in named:
        if id(parameter) not in registry.attached:
            registry.attach(parameter, name, policy)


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
    registry.detach(
        each.parameter for each in registry.attachments_of(optimizer) if each.policy.parent
    )


@functools.cache
def watch() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@uncompiled
def _before_step(optimizer: Optimizer, *_step_arguments: Any) -> None:
    is_distributed = hasattr(type(optimizer), "_plain_class")
    if is_distributed or _policies.get(optimizer, (-1,))[0] == registry.generation:
        return
    release_parameters_of(optimizer)
    owners = {each.policy for each in registry.attachments_of(optimizer)}
    _policies[optimizer] = registry.generation, list(owners)


@uncompiled
def _after_step(optimizer: Optimizer, *_step_arguments: Any) -> None:
    """The weights must be compared even if the wrapped `step` is never called, as under SAM."""
    for policy in _policies.get(optimizer, (-1, []))[1]:
        policy.reducer.native.note_update(policy.number)

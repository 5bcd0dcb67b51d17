"""Hears of the steps of optimizers that are not distributed, but hold parameters of one that is."""

import functools
import weakref
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from roundel.torch import _hooks, _outside_optimizer
from roundel.torch._policy import Policy
from roundel.torch._uncompiled import uncompiled
from roundel.torch._wrapping import Front

# The policies of each one's parameters, and the generation of `_hooks` at which they were found.
_policies: weakref.WeakKeyDictionary[Optimizer, tuple[int, list[Policy]]]
_policies = weakref.WeakKeyDictionary()


@functools.cache
def watch() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@uncompiled
def _before_step(optimizer: Optimizer, *_step_arguments: Any) -> None:
    if isinstance(optimizer, Front) or _policies.get(optimizer, (-1,))[0] == _hooks.generation:
        return
    _outside_optimizer.release_parameters_of(optimizer)
    owners = {each.policy for each in _hooks.attachments_of(optimizer)}
    _policies[optimizer] = _hooks.generation, list(owners)


@uncompiled
def _after_step(optimizer: Optimizer, *_step_arguments: Any) -> None:
    """The weights must be compared even if the wrapped `step` is never called, as under SAM."""
    for policy in _policies.get(optimizer, (-1, []))[1]:
        policy.reducer.native.note_update(policy.number)

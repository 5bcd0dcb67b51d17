"""Parameters that are in `named_parameters`, but not in the optimizer.

Their gradients stay local, and cost no traffic. But `clip_grad_norm_(model.parameters())` would
then compute a different norm on each rank. So clipping reduces them first, unless another optimizer
holds them.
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
from roundel.torch._reducer.client import ReducerClient
from roundel.torch._uncompiled import uncompiled

# For each plain optimizer: the `registry.version` when it was last checked, and the clients of its
# parameters.
_clients: weakref.WeakKeyDictionary[Optimizer, tuple[int, list[ReducerClient]]]
_clients = weakref.WeakKeyDictionary()


def register(named: Iterable[tuple[Tensor, str]], client: ReducerClient) -> None:
    for parameter, name in named:
        if id(parameter) not in registry.registered:
            registry.register(parameter, name, client)


def are_clipped_together(client: ReducerClient, clipping: FrameType) -> bool:
    """Whether the clipping frame takes one norm over this client's gradients and its parent's."""
    assert client.parent is not None
    listed = clipping.f_locals.get("tensors", clipping.f_locals.get("grads", ()))
    own = (parameter.grad for parameter in client.parent.parameters.values())
    if not isinstance(listed, list) or set(map(id, listed)).isdisjoint(map(id, own)):
        return False
    if not client.shows_placeholders:
        release_those_of_other_optimizers()
        client.configure(shows_placeholders=True)
    return bool(client.parameters)


def release_those_of_other_optimizers() -> None:
    """Search the heap, which is the only way to find an optimizer that has not stepped yet."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), Optimizer):
            release_parameters_of(candidate)


def release_parameters_of(optimizer: Optimizer) -> None:
    """Stop tracking parameters that another optimizer holds, since they are local on purpose."""
    registry.unregister(
        each.parameter for each in registry.registrations_of(optimizer) if each.client.parent
    )


@functools.cache
def install_step_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@uncompiled
def _before_step(optimizer: Optimizer, *_step_arguments: Any) -> None:
    is_distributed = hasattr(type(optimizer), "_plain_class")
    if is_distributed or _clients.get(optimizer, (-1,))[0] == registry.version:
        return
    release_parameters_of(optimizer)
    owners = {each.client for each in registry.registrations_of(optimizer)}
    _clients[optimizer] = registry.version, list(owners)


@uncompiled
def _after_step(optimizer: Optimizer, *_step_arguments: Any) -> None:
    """Have the reducer compare the weights even if the wrapped `step` is not called, as in SAM."""
    for client in _clients.get(optimizer, (-1, []))[1]:
        client.reducer.native.note_update(client.number)

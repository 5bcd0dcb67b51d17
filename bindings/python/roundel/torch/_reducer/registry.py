"""Connects parameters to the reducer of their process set, through autograd's hooks."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel.torch._reducer.client import ReducerClient


class Registration:
    """A parameter's entry in a reducer. It has only one, however many optimizers hold it."""

    def __init__(self, parameter: Tensor, name: str, client: ReducerClient, group: int) -> None:
        self.parameter, self.name, self.client, self.group = parameter, name, client, group
        self.users = 0 if client.parent else 1
        self.index = client.reducer.native.add_parameter(client.number, parameter, name, group)
        client.add_parameter(self.index, parameter, name)

    def remove(self) -> None:
        del self.client.parameters[self.index]
        self.client.gradients.remove(self.index)
        self.client.close_if_unused()


# By the parameter's id.
registered: dict[int, Registration] = {}
# Incremented whenever a parameter gets a new client.
version = 0


def register(parameter: Tensor, name: str, client: ReducerClient, group: int = -1) -> None:
    """Reduce the parameter's gradient until `release`. The new client replaces an earlier one."""
    global version
    version += 1
    earlier = registered.pop(id(parameter), None)
    if earlier is not None:
        earlier.remove()
    registered[id(parameter)] = Registration(parameter, name, client, group)
    if earlier is not None:
        registered[id(parameter)].users += earlier.users


def release(parameter_ids: Iterable[int]) -> None:
    for key in parameter_ids:
        registered[key].users -= 1
        if not registered[key].users:
            registered.pop(key).remove()


def renumber(client: ReducerClient, names: Mapping[Tensor, str], order: Sequence[int]) -> None:
    """Register the client's parameters again, without gaps, in the order of the ids in `order`."""
    positions = {key: position for position, key in enumerate(order)}
    own = [each for each in registered.values() if each.client is client]
    own.sort(key=lambda each: positions.get(id(each.parameter), len(positions)))
    with client.reducer.disconnected():
        for each in own:
            each.remove()
        client.gradients.forget_parameters()
        for each in own:
            name = names.get(each.parameter, each.name)
            registered[id(each.parameter)] = new = Registration(
                each.parameter, name, client, each.group
            )
            new.users = each.users


def registrations_of(optimizer: Optimizer) -> list[Registration]:
    groups = getattr(optimizer, "param_groups", ())
    ids = map(id, chain.from_iterable(group["params"] for group in groups))
    return [registered[key] for key in sorted(registered.keys() & ids)]


def unregister(parameters: Iterable[Tensor]) -> None:
    for parameter in list(parameters):
        registered.pop(id(parameter)).remove()


def parameters_of(param_groups: list[dict[str, Any]]) -> list[Tensor]:
    return list(chain.from_iterable(map(itemgetter("params"), param_groups)))


def can_have_gradient(parameter: Tensor) -> bool:
    with torch._C.DisableTorchFunctionSubclass():  # A lazy parameter would refuse to answer.
        return parameter.is_leaf and (parameter.is_floating_point() or parameter.is_complex())

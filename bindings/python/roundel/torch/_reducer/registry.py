"""Connects parameters to the reducer of their process set, through autograd's hooks."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel.torch._reducer.client import Policy


class Attachment:
    """A parameter's place in a reducer. However many optimizers hold it, it has one."""

    def __init__(self, parameter: Tensor, name: str, policy: Policy, group: int) -> None:
        self.parameter, self.name, self.policy, self.group = parameter, name, policy, group
        self.users = 0 if policy.parent else 1
        self.index = policy.reducer.native.add_parameter(policy.number, parameter, name, group)
        policy.admit(self.index, parameter, name)

    def remove(self) -> None:
        del self.policy.parameters[self.index]
        self.policy.gradients.remove(self.index)
        self.policy.close_if_unused()


# By the parameter's id.
attached: dict[int, Attachment] = {}
# Moves on whenever a parameter changes its policy.
generation = 0


def attach(parameter: Tensor, name: str, policy: Policy, group: int = -1) -> None:
    """Reduce the parameter's gradient until `release`. The latest policy replaces earlier ones."""
    global generation
    generation += 1
    earlier = attached.pop(id(parameter), None)
    if earlier is not None:
        earlier.remove()
    attached[id(parameter)] = Attachment(parameter, name, policy, group)
    if earlier is not None:
        attached[id(parameter)].users += earlier.users


def release(parameter_ids: Iterable[int]) -> None:
    for key in parameter_ids:
        attached[key].users -= 1
        if not attached[key].users:
            attached.pop(key).remove()


def renumber(policy: Policy, names: Mapping[Tensor, str], order: Sequence[int]) -> None:
    """Attach the policy's parameters afresh, in that order of their ids and without gaps."""
    places = {key: place for place, key in enumerate(order)}
    own = [each for each in attached.values() if each.policy is policy]
    own.sort(key=lambda each: places.get(id(each.parameter), len(places)))
    with policy.reducer.disconnected():
        for each in own:
            each.remove()
        policy.gradients.forget_parameters()
        for each in own:
            name = names.get(each.parameter, each.name)
            attached[id(each.parameter)] = new = Attachment(
                each.parameter, name, policy, each.group
            )
            new.users = each.users


def attachments_of(optimizer: Optimizer) -> list[Attachment]:
    groups = getattr(optimizer, "param_groups", ())
    ids = map(id, chain.from_iterable(group["params"] for group in groups))
    return [attached[key] for key in sorted(attached.keys() & ids)]


def detach(parameters: Iterable[Tensor]) -> None:
    for parameter in list(parameters):
        attached.pop(id(parameter)).remove()


def parameters_of(param_groups: list[dict[str, Any]]) -> list[Tensor]:
    return list(chain.from_iterable(map(itemgetter("params"), param_groups)))


def can_have_gradient(parameter: Tensor) -> bool:
    with torch._C.DisableTorchFunctionSubclass():  # A lazy parameter would refuse to answer.
        return parameter.is_leaf and (parameter.is_floating_point() or parameter.is_complex())

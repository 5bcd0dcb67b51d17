"""Lets an optimizer see only this rank's shards for one step, and then shares the new weights."""

from typing import NamedTuple
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from roundel import _core
from roundel._codes import ALLGATHER, ALLREDUCE, Max
from roundel._objects import allgather_object
from roundel._process_sets import ProcessSet, id_of
from roundel.torch._partition import Order, Place, flatten, unflatten
from roundel.torch._scattering import Scattering, check_dense
from roundel.torch._sharded_gradient import ShardedGradient


class _Part(NamedTuple):
    name: str
    parameter: Tensor
    order: Order
    weights: Tensor
    gradient: Tensor
    # The weights in order: a view of them, unless they have gaps or have been converted.
    flat: Tensor
    shard: Tensor


class ShardStep:
    """Each parameter is narrowed in place, so that it remains the key of its state."""

    def __init__(self, named: dict[Tensor, str], policy: Scattering, place: Place) -> None:
        self._named, self._policy, self._place = named, policy, place
        self._parts: list[_Part] = []
        # A subclass's step may call its base's, and both run the step hooks.
        self._depth = 0

    def begin(self, *_hook_arguments: object) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        self._parts = [
            self._part_of(p, name) for p, name in self._named.items() if p.grad is not None
        ]
        if self._place.size > 1:
            _check_alike(self._parts, self._policy.process_set)
        for part in self._parts:
            parameter, shard = part.parameter, part.shard
            parameter.grad = None
            if self._place.has_state_for(part.flat.numel()):
                gradient = self._own_gradient(part)
                if not part.order:  # A scalar stays one, as `cut` expects.
                    shard, gradient = shard[0], gradient[0]
                parameter.data, parameter.grad = shard, gradient

    def end(self, *_hook_arguments: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        parts = self._parts
        self.restore()
        if self._place.size > 1:
            _gather(parts, self._policy.process_set)
        for part in parts:
            if part.flat.data_ptr() != part.weights.data_ptr():
                part.weights.copy_(unflatten(part.flat, part.weights.shape, part.order))

    def restore(self) -> None:
        parts, self._parts = self._parts, []
        for part in parts:
            parameter = part.parameter
            # Some optimizers assign to `.data` instead of changing it.
            untouched = part.shard.data_ptr(), part.weights.data_ptr()
            if part.shard.numel() and parameter.data_ptr() not in untouched:
                part.shard.copy_(parameter.data)
            parameter.grad = None
            parameter.data = part.weights
            parameter.grad = part.gradient

    def _part_of(self, parameter: Tensor, name: str) -> _Part:
        gradient, weights, order = parameter.grad, parameter.data, self._policy.order_of(parameter)
        assert gradient is not None
        check_dense(gradient, name)
        flat = flatten(weights, order)
        return _Part(name, parameter, order, weights, gradient, flat, self._place.shard_of(flat))

    def _own_gradient(self, part: _Part) -> Tensor:
        gradient = part.gradient
        if not isinstance(gradient, ShardedGradient):
            return self._place.shard_of(flatten(gradient.detach(), part.order))
        if gradient.sharding.place != self._place:
            raise RuntimeError(
                f"the gradient {part.name!r} was sharded among other ranks; call zero_grad() after "
                "the ranks have changed"
            )
        return gradient.shard


def _gather(parts: list[_Part], process_set: ProcessSet) -> None:
    by_device: dict[torch.device, list[_Part]] = {}
    for part in parts:
        by_device.setdefault(part.flat.device, []).append(part)
    for group in by_device.values():
        shards, wholes = tuple(p.shard for p in group), tuple(p.flat for p in group)
        _core.submit(ALLGATHER, shards, wholes, None, True, "optimizer.weights", id_of(process_set))


def _check_alike(parts: list[_Part], process_set: ProcessSet) -> None:
    """Before anything changes. Shards that do not fit together would mix the weights up."""
    own = [(part.name, part.order) for part in parts]
    digest = crc32(repr(own).encode())
    extremes = np.array([digest, -digest], np.int64)
    where = "optimizer.shards", id_of(process_set)
    _core.submit(ALLREDUCE, extremes, extremes, None, True, *where, Max)
    if extremes[0] == -extremes[1]:
        return
    ranks = process_set.ranks or []
    first, *others = map(dict, allgather_object(own, "optimizer.layouts", process_set))
    for rank, other in zip(ranks[1:], others, strict=True):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise _core.RoundelInternalError(
                    f"ranks disagree on how to shard {name!r}: it has {_words(first.get(name))} on "
                    f"rank {ranks[0]}, but {_words(other.get(name))} on rank {rank}"
                )


def _words(order: Order | None) -> str:
    return "no gradient" if order is None else f"its dimensions in the memory order {list(order)}"

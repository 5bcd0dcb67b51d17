"""Loads an optimizer's state into the objects that the optimizer already has."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel.torch._reducer.registry import parameters_of


def load_in_place(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Load the state into the optimizer's existing objects, keeping the state's dtypes."""
    with loading_in_place(optimizer):
        optimizer.load_state_dict(state)
        _undo_casts(optimizer, state)


def _undo_casts(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Loading casts to the parameters' dtypes, which would make this rank differ from the root."""
    for index, parameter in enumerate(parameters_of(optimizer.param_groups)):
        loaded = optimizer.state.get(parameter, {})
        for key, sent in state.get("state", {}).get(index, {}).items():
            own = loaded.get(key)
            if isinstance(sent, Tensor) and isinstance(own, Tensor) and own.dtype != sent.dtype:
                loaded[key] = sent if own.shape == sent.shape else own  # It may be a shard.


@contextlib.contextmanager
def loading_in_place(optimizer: Optimizer) -> Iterator[None]:
    """On exit, copy what was loaded back into the original groups, state dicts and tensors.

    `load_state_dict` replaces them all, but schedulers and wrappers such as Lookahead keep
    references to them.
    """
    held = [
        (each, name, getattr(each, name))
        for each in _innermost_first(optimizer, set())
        for name in ("param_groups", "state")
        if hasattr(each, name)
    ]
    copier = _InPlaceCopier(parameters_of(optimizer.param_groups))
    try:
        yield
    finally:
        for owner, name, old in held:
            new = getattr(owner, name)
            if (kept := copier.copy_into(old, new)) is not new:
                setattr(owner, name, kept)


def _innermost_first(optimizer: Optimizer, seen: set[int]) -> Iterator[Optimizer]:
    """Yield nested optimizers too, since a wrapper's `load_state_dict` may also change them."""
    seen.add(id(optimizer))
    for value in vars(optimizer).values():
        if isinstance(value, Optimizer) and id(value) not in seen:
            yield from _innermost_first(value, seen)
    yield optimizer


class _InPlaceCopier:
    """Pairs old and new objects one to one, so that the result has the loaded state's aliasing.

    For example, groups share a tensor `lr` by default, but must stop sharing it if the root's
    groups do not.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        # By the new object's id. The entry keeps that object alive, so that its id is not reused.
        self._pairs: dict[int, tuple[Any, Any]] = {id(p): (p, p) for p in parameters}
        self._taken = set(self._pairs)

    def copy_into(self, old: Any, new: Any) -> Any:
        """Copy `new` into `old` and return `old`, or return `new` if it does not fit."""
        if type(old) is type(new) is tuple:
            return tuple(self._copy_items(old, new))
        if id(new) in self._pairs:
            return self._pairs[id(new)][0]
        if id(old) in self._taken or not _can_hold(old, new):
            return new
        self._pairs[id(new)] = old, new
        self._taken.add(id(old))
        if old is new:
            return old
        if isinstance(old, Tensor):
            old.detach().copy_(new.detach())
        elif isinstance(old, list):
            old[:] = self._copy_items(old, new)
        else:
            items = {key: self.copy_into(old.get(key), value) for key, value in new.items()}
            old.clear()
            old.update(items)
        return old

    def _copy_items(self, old: Any, new: Any) -> list[Any]:
        return [*map(self.copy_into, old, new), *new[len(old) :]]


def _can_hold(old: Any, new: Any) -> bool:
    if not isinstance(old, Tensor):
        return any(isinstance(old, kind) and isinstance(new, kind) for kind in (dict, list))
    return (
        type(old) is type(new)
        and old.layout == new.layout == torch.strided
        and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        # These cannot be written in place.
        and not (old.is_inference() or 0 in old.stride())
    )

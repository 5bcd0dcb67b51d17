"""Deep copies that reuse the arrays of an earlier copy, so that a commit allocates none."""

import copy
import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def copy_of(value: T, target: Any = None) -> T:
    """Deep-copy `value`, reusing the arrays that `target` has at the same keys and indices."""
    copies: dict[int, Any] = {}
    used: set[int] = set()

    def visit(item: Any, old: Any) -> None:
        if id(item) in copies or id(item) in used:
            return
        if isinstance(item, Mapping):
            used.add(id(item))
            for key, child in item.items():
                visit(child, old.get(key) if isinstance(old, Mapping) else None)
        elif isinstance(item, list | tuple):
            used.add(id(item))
            olds = old if isinstance(old, list | tuple) else ()
            for index, child in enumerate(item):
                visit(child, olds[index] if index < len(olds) else None)
        # An array that `target` holds under two names can be reused for only one of them.
        elif (made := copy_into(item, None if id(old) in used else old)) is not None:
            copies[id(item)] = made
            used.add(id(made))

    visit(value, target)
    return copy.deepcopy(value, copies)


@functools.singledispatch
def copy_into(item: Any, target: Any) -> Any:
    """Copy an array, into `target` if that matches it. None leaves the item to `deepcopy`."""
    return None


def is_array(item: Any) -> bool:
    return copy_into.dispatch(type(item)) is not copy_into.dispatch(object)


@copy_into.register(np.ndarray)
def _copy_array_into(item: Any, target: Any) -> Any:
    if type(item) is not np.ndarray or type(target) is not np.ndarray or item.dtype.hasobject:
        return None
    if (target.shape, target.dtype) != (item.shape, item.dtype):
        return None
    np.copyto(target, item)
    return target

"""Deep copies that write into the arrays of an earlier copy, so that a commit allocates none."""

import copy
import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def copy_of(value: T, spare: Any = None) -> T:
    """A deep copy. Arrays at the same keys and indices of `spare` are overwritten to make it."""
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
        # What was one array under two names may have become two.
        elif (made := refill(item, None if id(old) in used else old)) is not None:
            copies[id(item)] = made
            used.add(id(made))

    visit(value, spare)
    return copy.deepcopy(value, copies)


@functools.singledispatch
def refill(item: Any, spare: Any) -> Any:
    """A copy of an array, in `spare` if that is of its kind. None leaves it to `deepcopy`."""
    return None


def is_array(item: Any) -> bool:
    return refill.dispatch(type(item)) is not refill.dispatch(object)


@refill.register(np.ndarray)
def _refill_array(item: Any, spare: Any) -> Any:
    if type(item) is not np.ndarray or type(spare) is not np.ndarray or item.dtype.hasobject:
        return None
    if (spare.shape, spare.dtype) != (item.shape, item.dtype):
        return None
    np.copyto(spare, item)
    return spare

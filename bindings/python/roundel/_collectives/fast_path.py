"""Lets C++ serve a collective's usual calls, since their Python outlasts a small operation.

The decorated function stays the definition. C++ knows what its parameters mean by their names, and
passes on any call that needs a check, a conversion or a gradient.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from roundel import _codes as codes
from roundel import _core
from roundel._process_sets import ProcessSet, global_process_set

F = TypeVar("F", bound=Callable[..., Any])

_BY_ROWS = codes.ALLGATHER, codes.ALLTOALL, codes.GATHER, codes.SCATTER


class Autograd(NamedTuple):
    """For a function through which gradients flow, and which is no method of its framework."""

    framework: Any
    is_grad_enabled: Callable[[], bool]
    no_compression: Any


class _Plan(NamedTuple):
    """native/fast_path.cc reads these fields."""

    collective: int
    parameters: list[str]
    waits: bool
    everyone: ProcessSet
    # The framework's method that makes the value, if the runtime allocates the outputs.
    adopter: str | None
    returns_list: bool
    autograd: Autograd | None


def fast_path(
    collective: int, autograd: Autograd | None = None, returns_list: bool = False
) -> Callable[[F], F]:
    """The collective is in place, unless it is a method of a `Framework` or has `autograd`."""

    def decorate(function: F) -> F:
        parameters = list(inspect.signature(function).parameters)
        waits, adopter = "_async" not in function.__name__, None
        if collective == codes.ALLTOALL and not waits:
            adopter = "adopt_with_splits"
        elif collective in _BY_ROWS:
            adopter = "adopt_group" if "tensors" in parameters else "adopt_one"
        plan = _Plan(
            collective, parameters, waits, global_process_set, adopter, returns_list, autograd
        )
        return cast(F, functools.update_wrapper(_core.fast_path(function, plan), function))

    return decorate

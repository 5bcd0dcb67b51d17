"""Serves the usual calls of a collective in C++, since Python would outlast a small operation.

The decorated function remains the definition. C++ recognizes its parameters by their names, and
falls back to it for any call that needs a check, a conversion or a gradient.

A collective is defined once for its blocking and asynchronous forms. The definition takes the
keyword `_waits`, which is hidden from its signature, and which `async_form` sets to False.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from roundel import _codes as codes
from roundel import _core
from roundel._process_sets import ProcessSet, global_process_set

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")

_BY_ROWS = codes.ALLGATHER, codes.ALLTOALL, codes.GATHER, codes.SCATTER


class Autograd(NamedTuple):
    """What the fast path needs for a differentiable function, which has no `Framework` as self."""

    framework: Any
    is_grad_enabled: Callable[[], bool]
    no_compression: Any


class _Plan(NamedTuple):
    """native/fast_path.cc reads these fields."""

    collective: int
    parameters: list[str]
    waits: bool
    everyone: ProcessSet
    # If the runtime allocates the outputs: the `Framework` method that makes the result of them.
    adopter: str | None
    returns_list: bool
    autograd: Autograd | None


class _Traceable:
    """The base class of the native callables.

    Python calls those directly. Only torch.compile, which cannot look into C++, uses `__call__`.
    """

    __slots__ = ()
    _traced: Callable[..., Any] | None = None
    _call_native: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._traced is None:
            return self._call_native(*args, **kwargs)
        return self._traced(*args, **kwargs)


def trace_as(native: Any, function: Callable[..., Any]) -> None:
    """Have torch.compile trace `function` in place of a native callable."""
    native._traced = function


def _make_traceable(function: F) -> F:
    return cast(F, _core.fast_path(function, None, _Traceable))


# The collectives' definitions call these, so that torch.compile can trace them to the end.
submit = _make_traceable(_core.submit)
warn = _make_traceable(warnings.warn)


def fast_path(
    collective: int, autograd: Autograd | None = None, returns_list: bool = False
) -> Callable[[F], F]:
    """The collective is in place, unless it is a method of a `Framework` or has `autograd`."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        public = {name: each for name, each in signature.parameters.items() if name != "_waits"}
        function.__signature__ = signature.replace(parameters=list(public.values()))
        function.__annotations__.pop("_waits", None)
        waits, adopter = "_async" not in function.__name__, None
        if collective == codes.ALLTOALL and not waits:
            adopter = "adopt_with_splits"
        elif collective in _BY_ROWS:
            adopter = "adopt_group" if "tensors" in public else "adopt_one"
        plan = _Plan(
            collective, list(public), waits, global_process_set, adopter, returns_list, autograd
        )
        native = _core.fast_path(function, plan, _Traceable)
        functools.update_wrapper(native, function)
        native._collective = collective
        return native

    return decorate


def async_form(blocking: Callable[P, Any], note: str = "") -> Callable[P, int]:
    """Derive `allreduce_async` from `allreduce`, or `allreduce_async_` from `allreduce_`."""
    original = inspect.unwrap(blocking)
    stem = original.__name__.removesuffix("_")
    name = original.__name__.replace(stem, f"{stem}_async")
    # A copy of the function, since a wrapper would add a Python frame to the general path.
    code = original.__code__.replace(co_name=name)
    function = FunctionType(code, original.__globals__, name, original.__defaults__)
    function.__kwdefaults__ = {"_waits": False}
    function.__qualname__ = original.__qualname__.removesuffix(original.__name__) + name
    function.__annotations__ = original.__annotations__ | {"return": int}
    summary = f"Start `{original.__name__}`, and return a handle for `synchronize`."
    function.__doc__ = f"{summary} {note}".strip()
    return fast_path(cast(Any, blocking)._collective)(function)

"""Checks the arguments of a job on Ray or Spark, before it waits for any of their resources."""

import importlib.util
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from roundel._limits import MAX_COOLDOWN, MAX_RANKS


def check_count(name: str, value: object, low: int = 1, high: float = MAX_RANKS) -> None:
    """None passes, since it means the default."""
    if value is None or (isinstance(value, numbers.Integral) and low <= int(value) <= high):
        return
    allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    raise ValueError(f"{name} is {value!r}, but it must be a whole number {allowed}")


def check_positive(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
        raise ValueError(f"{name} is {value!r}, but it must be a number above 0")


def check_cooldown_range(value: object) -> None:
    if value is None:
        return
    if not isinstance(value, Sequence) or len(value) != 2 or None in value:
        raise ValueError(f"cooldown_range is {value!r}, but it must be two numbers of seconds")
    check_count("cooldown_range[0]", value[0], 1, MAX_COOLDOWN)
    check_count("cooldown_range[1]", value[1], value[0], MAX_COOLDOWN)


def check_function(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}")


def as_args(name: str, value: object) -> tuple[Any, ...]:
    """Text or a dict would unpack without an error, as when `("path")` lacks its comma."""
    if value is None:
        return ()
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
        raise TypeError(f"{name} must be a list or a tuple, not {type(value).__name__}")
    return tuple(value)


def as_kwargs(name: str, value: object) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, not {type(value).__name__}")
    return dict(value or {})


def check_installed(feature: str, *packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise ModuleNotFoundError(
            f"{feature} needs {' and '.join(missing)}; run `pip install {' '.join(missing)}`",
            name=missing[0],
        )

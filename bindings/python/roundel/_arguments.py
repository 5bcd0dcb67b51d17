"""Checks the arguments of a job on Ray or Spark, before it waits for any of their resources."""

import math
import numbers

MAX_RANKS = 1024


def check_count(name: str, value: object, low: int = 1, high: float = MAX_RANKS) -> None:
    """None passes, since it means the default."""
    if value is None or (isinstance(value, numbers.Integral) and low <= int(value) <= high):
        return
    allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    raise ValueError(f"{name} is {value!r}, but it must be a whole number {allowed}")


def check_positive(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
        raise ValueError(f"{name} is {value!r}, but it must be a number above 0")


def check_function(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}")

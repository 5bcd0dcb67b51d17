"""Finds the NaNs that a commit would put in place of good values."""

import cmath
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from roundel import _core


class Entry(NamedTuple):
    """One array of the state, and its copy in the last commit if there is one."""

    name: str
    live: Any
    saved: Any
    # In a model or an optimizer a NaN is never meant, even if it replaces nothing.
    is_trained: bool = False
    # Only in a trainable weight is an Inf a failure. Elsewhere it may be a mask or a best loss.
    refuses_inf: bool = False


class Problem(NamedTuple):
    rank: int
    # Of the array.
    name: str
    # Which gradient has spoilt it, if this rank knows.
    cause: str


def refusal(problems: Iterable[Problem | None]) -> Exception:
    rank, name, cause = min(filter(None, problems), key=lambda problem: not problem.cause)
    return _core.NonFiniteError(
        f"the commit is refused, and the last one stands: {name} is no longer finite on rank {rank}"
        + (f", since {cause}" if cause else "")
    )


class ArrayKind(NamedTuple):
    # Takes arrays of floats. It is one pass over each, and one wait for each device.
    sums: Callable[[Sequence[Any]], Sequence[complex]]
    # Which elements are NaN, or with `counts_inf` not finite.
    mask: Callable[[Any, bool], Any]


def _numpy_sums(arrays: Sequence[Any]) -> list[complex]:
    with np.errstate(all="ignore"):
        return [complex(array.sum()) for array in arrays]


_NUMPY = ArrayKind(_numpy_sums, lambda array, inf: ~np.isfinite(array) if inf else np.isnan(array))


@functools.singledispatch
def kind_of(item: Any) -> ArrayKind | None:
    """None unless it is an array of floats."""
    return _NUMPY if type(item) is np.ndarray and item.dtype.kind in "fc" else None


def entries(name: str, live: Any, saved: Any, is_trained: bool = False) -> Iterator[Entry]:
    """The arrays in nested dicts and lists. A single number outside a model is only a metric."""
    pending, seen = [(name, live, saved)], set()
    while pending:
        name, item, old = pending.pop()
        if isinstance(item, Mapping | list | tuple):
            if id(item) not in seen:
                seen.add(id(item))
                olds = _children(old)
                pending += [
                    (f"{name}[{key!r}]", child, olds.get(key))
                    for key, child in _children(item).items()
                    if not isinstance(child, int | float | str)
                ]
        elif kind_of(item) is not None and (is_trained or item.ndim > 0):
            yield Entry(name, item, old, is_trained)


def _children(item: Any) -> Mapping[Any, Any]:
    if isinstance(item, list | tuple):
        return dict(enumerate(item))
    return item if isinstance(item, Mapping) else {}


def first_non_finite(candidates: Iterable[Entry]) -> str | None:
    by_kind: dict[ArrayKind, list[Entry]] = {}
    for entry in candidates:
        if kind := kind_of(entry.live):
            by_kind.setdefault(kind, []).append(entry)
    for kind, own in by_kind.items():
        for entry, total in zip(own, kind.sums([entry.live for entry in own]), strict=True):
            is_suspect = not cmath.isfinite(total) if entry.refuses_inf else cmath.isnan(total)
            if is_suspect and _is_spoilt(entry, kind):
                return entry.name
    return None


def _is_spoilt(entry: Entry, kind: ArrayKind) -> bool:
    if kind_of(entry.saved) is not kind or entry.saved.shape != entry.live.shape:
        return entry.is_trained and bool(kind.mask(entry.live, False).any())
    return any(
        (kind.mask(entry.live, counts_inf) & ~kind.mask(entry.saved, counts_inf)).any()
        for counts_inf in {False, entry.refuses_inf}
    )

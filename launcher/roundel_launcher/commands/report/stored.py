"""Validation shared by the readers of dumps and of timelines."""

from pathlib import Path
from typing import Any, TypeVar

from roundel_launcher.common.errors import LaunchError

VERSION = 1
MAX_RANKS = 1 << 20
# The exceptions that parsing and indexing malformed JSON can raise.
PARSE_ERRORS = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)

T = TypeVar("T")


def field(record: Any, key: str, kind: type[T]) -> T:
    value = record.get(key)
    if type(value) is not kind:
        raise ValueError(f'"{key}" is missing or has the wrong type')
    return value


def optional(record: Any, key: str, kind: type[T]) -> T | None:
    return None if record.get(key) is None else field(record, key, kind)


def job_size(header: Any, name: str, path: Path) -> int:
    """Check that this release can read what follows `header`, and return the number of ranks."""
    if not isinstance(header, dict) or header.get("format") != f"roundel-{name}":
        raise ValueError(f"it does not begin as a {name} of Roundel's does")
    if (version := field(header, "version", int)) > VERSION:
        raise LaunchError(
            f"{path} is a {name} of version {version}, but this Roundel reads up to version "
            f"{VERSION}; use the release that wrote it, or a later one"
        )
    if not 1 <= (size := field(header, "size", int)) <= MAX_RANKS:
        raise ValueError(f"it has {size} ranks, and the limit is {MAX_RANKS}")
    return size

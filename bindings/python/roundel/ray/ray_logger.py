"""Sends values from the ranks of an elastic job to the driver."""

from collections.abc import Callable

__all__ = ["log"]
# The worker of an elastic job sets it.
_send: Callable[[object], None] | None = None


def log(info_dict: object) -> None:
    """Pass a value to the `callbacks` of `run`. Outside an elastic job on Ray, it does nothing."""
    if _send:
        _send(info_dict)

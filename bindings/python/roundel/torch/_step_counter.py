"""Counts the steps of every torch optimizer, so that DDP's and FSDP's programs show theirs too."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from roundel import _core

_is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
# A subclass whose `step` calls its base's runs the hooks twice, one pair inside the other.
_is_uncounted = False
_is_paused = False


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For steps that Roundel itself takes."""
    global _is_paused
    _is_paused = True
    try:
        yield
    finally:
        _is_paused = False


def _before_step(*_step_arguments: Any) -> None:
    global _is_uncounted
    if not _is_compiling():
        _is_uncounted = not _is_paused


def _after_step(optimizer: Optimizer, *_step_arguments: Any) -> None:
    global _is_uncounted
    # A call into Roundel would break the graph of a compiled step.
    if not _is_compiling() and _is_uncounted:
        _is_uncounted = False
        _core.count_step(optimizer)


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)

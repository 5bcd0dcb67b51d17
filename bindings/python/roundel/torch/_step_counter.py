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
_is_step_pending = False
_is_paused = False


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Leave out the steps that Roundel itself takes, as when it probes an optimizer."""
    global _is_paused
    _is_paused = True
    try:
        yield
    finally:
        _is_paused = False


def _before_step(*_step_arguments: Any) -> None:
    global _is_step_pending
    if not _is_compiling():
        _is_step_pending = not _is_paused


def _after_step(optimizer: Optimizer, *_step_arguments: Any) -> None:
    global _is_step_pending
    # A call into Roundel would break the graph of a compiled step.
    if not _is_compiling() and _is_step_pending:
        _is_step_pending = False
        _core.count_step(optimizer)


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)

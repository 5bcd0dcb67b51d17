"""Keeps torch.compile out of the methods that PyTorch calls, as it is out of a C++ backend's."""

import inspect
from typing import Any, TypeVar

import torch

Class = TypeVar("Class", bound=type)


def uncompiled(cls: Class) -> Class:
    """Unlike `torch.compiler.disable`, this imports no compiler and adds nothing to a call."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # Older releases give up on them by themselves.
        skip = frames._FrameAction.SKIP
        for method in filter(inspect.isfunction, vars(cls).values()):
            frames.set_code_exec_strategy(method.__code__, frames._FrameExecStrategy(skip, skip))
    return cls

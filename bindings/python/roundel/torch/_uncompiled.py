"""Keeps torch.compile out of a class's methods, as it is out of C++ code."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Class = TypeVar("Class", bound=type)
_frames: Any = torch._C._dynamo.eval_frame


def uncompiled(cls: Class) -> Class:
    """`torch.compiler.disable` would import the compiler, and slow every call."""
    methods = {name: item for name, item in vars(cls).items() if inspect.isfunction(item)}
    for name, method in methods.items():
        if hasattr(_frames, "set_code_exec_strategy"):
            skip = _frames._FrameAction.SKIP
            _frames.set_code_exec_strategy(method.__code__, _frames._FrameExecStrategy(skip, skip))
        else:
            setattr(cls, name, _with_tracing_off(method))
    return cls


def _with_tracing_off(method: Callable[..., Any]) -> Callable[..., Any]:
    """Older releases can skip a function, but not those that it calls."""

    def call(*args: Any, **kwargs: Any) -> Any:
        tracer = _frames.set_eval_frame(None)
        try:
            return method(*args, **kwargs)
        finally:
            _frames.set_eval_frame(tracer)

    _frames.skip_code(call.__code__)
    return functools.wraps(method)(call)

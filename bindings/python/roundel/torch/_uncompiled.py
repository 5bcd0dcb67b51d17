"""Keeps torch.compile from tracing a function or a class's methods."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Code = TypeVar("Code", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame


def uncompiled(code: Code) -> Code:
    """Like `torch.compiler.disable`, which would import the compiler and slow down every call."""
    if isinstance(code, type):
        for name, item in list(vars(code).items()):
            if inspect.isfunction(item):
                setattr(code, name, uncompiled(item))
    elif hasattr(_frames, "set_code_exec_strategy"):
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(code.__code__, _frames._FrameExecStrategy(skip, skip))
    else:
        return cast(Code, _with_tracing_off(code))
    return code


def _with_tracing_off(method: Callable[..., Any]) -> Callable[..., Any]:
    """Older PyTorch releases can skip a function, but still trace the functions that it calls."""

    def call(*args: Any, **kwargs: Any) -> Any:
        tracer = _frames.set_eval_frame(None)
        try:
            return method(*args, **kwargs)
        finally:
            _frames.set_eval_frame(tracer)

    _frames.skip_code(call.__code__)
    return functools.wraps(method)(call)

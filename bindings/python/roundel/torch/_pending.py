"""What `.grad` holds while a gradient has yet to be reduced, or is being reduced.

It is the very tensor that autograd made, with its class changed, so that each use comes here first.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_flatten, tree_map

from roundel import _core
from roundel.torch import _unoptimized
from roundel.torch._backward import current_task
from roundel.torch._policy import Policy
from roundel.torch._sharded_gradient import ShardedGradient
from roundel.torch._uncompiled import uncompiled

# PyTorch's functions by name, without "_foreach_". These say nothing of the values:
_METADATA = {
    *("device", "dtype", "layout", "shape", "ndim", "dim", "size", "numel", "nelement", "stride"),
    *("is_cpu", "is_cuda", "is_sparse", "is_complex", "is_contiguous", "is_floating_point"),
    *("element_size", "grad_fn", "is_leaf", "requires_grad", "requires_grad_", "detach_"),
    *("_is_view", "_version", "__hash__", "__len__"),
}
_OVERWRITES = {"zero_", "fill_", "copy_"}
_SCALINGS = {"mul_", "div_", "true_divide_", "__imul__", "__itruediv__", "__idiv__"}
_CLAMPS = {"clamp_", "clamp_min_", "clamp_max_", "clip_"}
_WRITES = {"__iadd__", "__isub__", "__ipow__", "__setitem__", "__set__"}
# Reads from which no factor for clipping is made.
_CHECKS = {"isfinite", "isnan", "isinf", "__repr__", "__format__"}


class PendingGradient(Tensor):
    """Any use of a gradient in flight waits for it. One that is only local stays so, except that
    clipping and a `GradScaler` reduce it first, since they must see what one process would.
    """

    # The parameter's policy, and its index there.
    _owner: tuple[Policy, int]
    # Set in place of that, if this tensor only stands for another.
    _target: Tensor

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map(_follow, (args, kwargs or {}))
        name = _name_of(function)
        pending = _pending_in((args, kwargs))
        is_write = "out" in kwargs or name in _WRITES | _SCALINGS or _is_in_place(name)
        written = _pending_in(kwargs.get("out", args[:1])) if is_write else []
        if unready := _policies_to_reduce(name, pending, written):
            _reduce(unready)
            args, kwargs = tree_map(_follow, (args, kwargs))
            written = []
        # Choosing them may also have let go of a parameter that another optimizer holds.
        pending = _pending_in((args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            if name in _METADATA or not pending:
                return function(*args, **kwargs)
            if name in ("data", "detach") and not pending[0].requires_grad:
                return _forward(function(*args), pending[0])
            if written:
                _note_write(name, written)
            elif name not in _CHECKS:
                for gradient in filter(_is_local, pending):
                    gradient._owner[0].was_read = True
            targets = set(map(id, written))
            args, kwargs = tree_map(lambda t: _value_of(t, id(t) in targets), (args, kwargs))
            return function(*args, **kwargs)


def _name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name.removeprefix("_foreach_")


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _pending_in(arguments: Any) -> list[PendingGradient]:
    return [leaf for leaf in tree_flatten(arguments)[0] if type(leaf) is PendingGradient]


def _is_local(gradient: PendingGradient) -> bool:
    policy, index = gradient._owner
    return policy.gradients.is_local(index)


def _follow(value: Any) -> Any:
    while type(value) is PendingGradient and "_target" in vars(value):
        value = value._target
    return value


def _forward(tensor: Tensor, target: Tensor) -> Tensor:
    tensor.__class__ = PendingGradient
    vars(tensor)["_target"] = target
    return tensor


def _value_of(value: Any, is_written: bool) -> Any:
    if type(value) is not PendingGradient:
        return value
    policy, index = value._owner
    earlier = policy.gradients.hidden_part(index)
    if not _is_local(value):
        # Without an earlier result it is a placeholder, whose elements share their memory.
        return torch.zeros_like(value) if earlier is None else earlier.as_subclass(Tensor)
    if is_written:
        return value
    return value.as_subclass(Tensor) if earlier is None else earlier + value


def _policies_to_reduce(
    name: str, pending: list[PendingGradient], written: list[PendingGradient]
) -> list[Policy]:
    caller = _find_caller()
    chosen = []
    for policy in dict.fromkeys(gradient._owner[0] for gradient in pending):
        if policy.reducer.native.is_pending(policy.number):
            must_reduce = caller is not None or name not in _METADATA
        elif policy.no_sync_depth or current_task() >= 0 or not policy.gradients.has_local():
            must_reduce = False
        elif caller is not None:
            must_reduce = policy.beside is None or _unoptimized.are_clipped_along(policy, caller)
        else:
            must_reduce = _needs_reduced_values(name, policy, written)
        if must_reduce:
            chosen.append(policy)
    return chosen


def _find_caller() -> FrameType | None:
    """The frame of PyTorch's clipping or of its `GradScaler`, if the use comes from one of them."""
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith(("/clip_grad.py", "/grad_scaler.py")):
        frame = frame.f_back
    return frame


def _needs_reduced_values(name: str, policy: Policy, written: list[PendingGradient]) -> bool:
    indices = [gradient._owner[1] for gradient in written if gradient._owner[0] is policy]
    if not indices or name in _OVERWRITES | _METADATA:
        return False
    if any(policy.gradients.hidden_part(index) is not None for index in indices):
        return True
    is_weighted = policy.weights.was_ever_set and name not in _SCALINGS
    return policy.beside is None and (name in _CLAMPS or is_weighted)


def _note_write(name: str, written: list[PendingGradient]) -> None:
    for gradient in written:
        policy, index = gradient._owner
        if name in _OVERWRITES:
            policy.gradients.note_overwritten(index, name == "zero_")
        elif name in _SCALINGS and policy.was_read and policy.communicates and current_task() < 0:
            raise RuntimeError(
                f"the gradients of {policy.name!r} were read and are now being scaled, as in "
                "clipping, but they are still this rank's own, since the last backward pass did "
                "not communicate; call optimizer.synchronize() first, or do it inside no_sync() "
                "to scale each rank's own"
            )


def _reduce(policies: Iterable[Policy]) -> None:
    for reducer in dict.fromkeys(policy.reducer for policy in policies):
        guarded = [pair for each in reducer.live_policies() for pair in each.gradients.guarded()]
        reducer.native.reduce([policy.number for policy in policies if policy.reducer is reducer])
        # The program may hold the old tensors, as clipping does.
        for tensor, parameter in guarded:
            gradient = parameter.grad
            if gradient is not None and gradient is not tensor and type(tensor) is Tensor:
                _forward(tensor, gradient)


@functools.cache
def register() -> None:
    _core.register_gradient_types(PendingGradient, ShardedGradient)
    # So that clipping takes the same path, and rounds alike, on ranks whose gradients are plain.
    getattr(_foreach_utils, "_foreach_supported_types", []).append(PendingGradient)

"""What `.grad` holds while a gradient is waiting to be reduced, or is being reduced.

It is the same tensor that autograd made, with its class changed so that this module intercepts
every use.
"""

import math
import sys
from collections.abc import Callable, Iterable
from fractions import Fraction
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from roundel._codes import Sum
from roundel.torch._reducer import outside_optimizer
from roundel.torch._reducer.client import ReducerClient
from roundel.torch._reducer.hooks import current_task
from roundel.torch._uncompiled import uncompiled

# PyTorch's functions by name, without "_foreach_". These do not read the values:
_METADATA = {
    *("device", "dtype", "layout", "shape", "ndim", "dim", "size", "numel", "nelement", "stride"),
    *("is_cpu", "is_cuda", "is_sparse", "is_complex", "is_contiguous", "is_floating_point"),
    *("element_size", "grad_fn", "is_leaf", "requires_grad", "requires_grad_", "detach_"),
    *("_is_view", "_version", "__hash__", "__len__"),
}
# The following names also lack "_" and "__", so that they cover in-place forms and operators.
_OVERWRITES = {"zero", "fill", "copy", "set"}
# These give the same result before an average as after it.
_SCALINGS = {"mul", "imul", "rmul", "div", "idiv", "truediv", "itruediv", "true_divide", "neg"}
_SUMS = {"add", "iadd", "radd", "sub", "isub", "rsub", "addcmul", "setitem", "masked_fill"}
# These copy or inspect the values, and are not steps of clipping.
_COPIES = {"clone", "to", "float", "double", "cpu", "isfinite", "isnan", "isinf", "repr", "format"}


class PendingGradient(Tensor):
    """A gradient that has not been reduced yet.

    If it is in flight, any use waits for the reduction. If it is only local, it stays local, except
    that clipping and a `GradScaler` reduce it first, since they must see what a single process
    would.
    """

    # The parameter's client, and its index there.
    _owner: tuple[ReducerClient, int]
    # Set instead of `_owner` if this tensor is only an alias of another.
    _target: Tensor

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map(_resolve_alias, (args, kwargs or {}))
        name = _name_of(function)
        pending = _pending_in((args, kwargs))
        written = _pending_in(kwargs.get("out", args[:1])) if _is_write(name, kwargs) else []
        operation = name.strip("_")
        if unready := _clients_to_reduce(name, pending, written):
            _reduce(unready)
            args, kwargs = tree_map(_resolve_alias, (args, kwargs))
            written = []
        # Choosing the clients may have released a parameter that another optimizer holds.
        pending = _pending_in((args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            if name in _METADATA or not pending:
                return function(*args, **kwargs)
            if name in ("data", "detach") and not pending[0].requires_grad:
                return _make_alias(function(*args), pending[0])
            for gradient in written:
                _note_write(operation, gradient, args)
            targets = set(map(id, written))
            values = tree_map(lambda t: _value_of(t, id(t) in targets), (args, kwargs))
            result = function(*values[0], **values[1])
            for gradient in () if written else filter(_is_local, pending):
                _note_read(operation, gradient, args, result)
            return result


def _name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name.removeprefix("_foreach_")


def _is_write(name: str, kwargs: dict[str, Any]) -> bool:
    operators = "__imul__", "__idiv__", "__itruediv__", "__iadd__", "__isub__", "__ipow__"
    is_in_place = name.endswith("_") and not name.endswith("__")
    return is_in_place or "out" in kwargs or name in (*operators, "__setitem__", "__set__")


def _pending_in(arguments: Any) -> list[PendingGradient]:
    return [leaf for leaf in tree_flatten(arguments)[0] if type(leaf) is PendingGradient]


def _is_local(gradient: PendingGradient) -> bool:
    client, index = gradient._owner
    return client.gradients.is_local(index)


def _resolve_alias(value: Any) -> Any:
    while type(value) is PendingGradient and "_target" in vars(value):
        value = value._target
    return value


def _make_alias(tensor: Tensor, target: Tensor) -> Tensor:
    tensor.__class__ = PendingGradient
    vars(tensor)["_target"] = target
    return tensor


def _value_of(value: Any, is_written: bool) -> Any:
    if type(value) is not PendingGradient:
        return value
    if is_written and _is_local(value):
        return value
    client, index = value._owner
    # Without a local part it may be a placeholder, whose elements share their memory.
    local = value.as_subclass(Tensor) if _is_local(value) else torch.zeros_like(value)
    if client.parent is not None and (weight := client.gradients.local_weight()) is not None:
        local = local / weight.where(weight > 0, 1).to(local.dtype)  # No step will divide it later.
    earlier = client.gradients.hidden_part(index)
    # The program may assign the value back, and Sum would then count `earlier` once per rank.
    if earlier is None or (client.op == Sum and client.process_set.rank() != 0):
        return local
    return earlier + local


def _clients_to_reduce(
    name: str, pending: list[PendingGradient], written: list[PendingGradient]
) -> list[ReducerClient]:
    caller = _find_clipping_or_scaler()
    chosen = []
    for client in dict.fromkeys(gradient._owner[0] for gradient in pending):
        if client.reducer.native.is_pending(client.number):
            must_reduce = caller is not None or name not in _METADATA
        elif client.no_sync_depth or current_task() >= 0 or not client.gradients.has_local():
            must_reduce = False
        elif caller is not None:
            must_reduce = client.parent is None or outside_optimizer.are_clipped_together(
                client, caller
            )
        else:
            must_reduce = _needs_reduced_values(name, client, written)
        if must_reduce:
            chosen.append(client)
    return chosen


def _find_clipping_or_scaler() -> FrameType | None:
    """The frame of PyTorch's clipping or of its `GradScaler`, if the use comes from one of them."""
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith(("/clip_grad.py", "/grad_scaler.py")):
        frame = frame.f_back
    return frame


def _needs_reduced_values(name: str, client: ReducerClient, written: list[PendingGradient]) -> bool:
    indices = [gradient._owner[1] for gradient in written if gradient._owner[0] is client]
    operation = name.strip("_")
    if not indices or operation in _OVERWRITES or name in _METADATA:
        return False
    if any(client.gradients.hidden_part(index) is not None for index in indices):
        return True
    return client.parent is None and not _commutes(operation, client)


def _commutes(operation: str, client: ReducerClient) -> bool:
    """Whether the operation commutes with the reduction.

    Adding does not if batch weights are in use, since the gradient is then still multiplied by its
    weight.
    """
    return operation in _SCALINGS or (operation in _SUMS and not client.weights.was_ever_set)


def _is_constant(factor: Any) -> bool:
    """Whether it is a simple fraction, such as 1 / passes. A factor made from a norm is not."""
    if not isinstance(factor, int | float) or not math.isfinite(factor):
        return False
    return float(Fraction(factor).limit_denominator(4096)) == factor


def _may_be_clipping(operation: str, client: ReducerClient, args: Any) -> bool:
    is_scaling = operation in _SCALINGS and len(args) > 1 and not _is_constant(args[1])
    return is_scaling and client.was_norm_taken


def _can_detect_clipping(client: ReducerClient) -> bool:
    return client.communicates and current_task() < 0


def _note_read(operation: str, gradient: PendingGradient, args: Any, result: Any) -> None:
    client = gradient._owner[0]
    if operation in _COPIES or not _can_detect_clipping(client):
        return
    if _commutes(operation, client):
        client.was_clipped_copy_made |= _may_be_clipping(operation, client, args)
    else:
        client.was_norm_taken = True
        client.was_clipped_copy_made |= getattr(result, "shape", None) == gradient.shape


def _note_write(operation: str, gradient: PendingGradient, args: Any) -> None:
    client, index = gradient._owner
    is_written_back = client.was_clipped_copy_made and operation in ("copy", "set")
    if _can_detect_clipping(client) and (
        is_written_back or _may_be_clipping(operation, client, args)
    ):
        raise _local_clipping_error(client)
    if operation in _OVERWRITES and operation != "set":
        client.gradients.note_overwritten(index, operation == "zero")


def check_assignments(client: ReducerClient) -> None:
    """Raise if the program has replaced local gradients with ones that it has clipped."""
    if client.was_clipped_copy_made:
        client.was_clipped_copy_made = False
        for tensor, parameter in client.gradients.pending_tensors():
            if parameter.grad is not None and parameter.grad is not tensor:
                raise _local_clipping_error(client)


def _local_clipping_error(client: ReducerClient) -> RuntimeError:
    return RuntimeError(
        f"the gradients of {client.name!r} are being changed by their own values, as in clipping, "
        "but they are still this rank's own, since the last backward pass did not communicate; "
        "call optimizer.synchronize() first, or do it inside no_sync() to change each rank's own"
    )


def _reduce(clients: Iterable[ReducerClient]) -> None:
    for reducer in dict.fromkeys(client.reducer for client in clients):
        pending = [
            pair for each in reducer.live_clients() for pair in each.gradients.pending_tensors()
        ]
        reducer.native.reduce([client.number for client in clients if client.reducer is reducer])
        # The program may hold the old tensors, as clipping does.
        for tensor, parameter in pending:
            gradient = parameter.grad
            if gradient is not None and gradient is not tensor and type(tensor) is Tensor:
                _make_alias(tensor, gradient)

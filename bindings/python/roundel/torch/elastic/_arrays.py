"""Registers how the framework-neutral states copy tensors, and how they find NaNs in them."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from roundel.elastic._copies import copy_into
from roundel.elastic._nan_check import ArrayOps, array_ops_of

_FLOATS = (torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble)


@copy_into.register(Tensor)
@torch.inference_mode(False)  # An inference tensor could not be overwritten later.
def _copy_tensor_into(item: Tensor, target: Any) -> Tensor | None:
    if type(item) not in (Tensor, nn.Parameter):
        return None
    if item.layout == torch.strided and _meta_of(target) == _meta_of(item):
        target.detach().copy_(item.detach())
    else:
        target = item.detach().clone()
        if type(item) is nn.Parameter:
            target = nn.Parameter(target, requires_grad=False)
    made: Tensor = target.requires_grad_(item.requires_grad and item.is_leaf)
    return made


def _meta_of(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.is_quantized:
        return id(value)
    return type(value), value.layout, value.shape, value.dtype, value.device


@functools.lru_cache(maxsize=16)
def _scalars(count: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Any]:
    """Cached, so that a commit allocates nothing."""
    whole = torch.empty(count, dtype=dtype, device=device)
    return whole, whole.unbind()


@torch.inference_mode(False)
def _sums(tensors: Sequence[Tensor]) -> list[complex]:
    indices = defaultdict(list)
    for index, tensor in enumerate(tensors):
        indices[tensor.dtype, tensor.device].append(index)
    sums: dict[int, complex] = {}
    for (dtype, device), own in indices.items():
        whole, scalars = _scalars(len(own), dtype, device)
        for index, scalar in zip(own, scalars, strict=True):
            torch.sum(tensors[index].detach(), dim=None, out=scalar)
        sums.update(zip(own, whole.tolist(), strict=True))
    return [sums[index] for index in range(len(tensors))]


_TORCH = ArrayOps(_sums, lambda tensor, inf: ~tensor.isfinite() if inf else tensor.isnan())


@array_ops_of.register(Tensor)
def _tensor_ops(item: Tensor) -> ArrayOps | None:
    is_plain = type(item) in (Tensor, nn.Parameter) and item.layout == torch.strided
    return _TORCH if is_plain and item.dtype in _FLOATS and not item.is_meta else None

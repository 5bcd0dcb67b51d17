"""Teaches the framework-neutral states to copy tensors, and to look for NaNs in them."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from roundel.elastic._copies import refill
from roundel.elastic._nan_check import ArrayKind, kind_of

_FLOATS = (torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble)


@refill.register(Tensor)
@torch.inference_mode(False)  # A buffer that was made in that mode could not be refilled.
def _refill_tensor(item: Tensor, spare: Any) -> Tensor | None:
    if type(item) not in (Tensor, nn.Parameter):
        return None
    if item.layout == torch.strided and _form_of(spare) == _form_of(item):
        spare.detach().copy_(item.detach())
    else:
        spare = item.detach().clone()
        if type(item) is nn.Parameter:
            spare = nn.Parameter(spare, requires_grad=False)
    made: Tensor = spare.requires_grad_(item.requires_grad and item.is_leaf)
    return made


def _form_of(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.is_quantized:
        return id(value)
    return type(value), value.layout, value.shape, value.dtype, value.device


@functools.lru_cache(maxsize=16)
def _scalars(count: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Any]:
    """They are kept, so that a commit allocates nothing."""
    whole = torch.empty(count, dtype=dtype, device=device)
    return whole, whole.unbind()


@torch.inference_mode(False)
def _sums(tensors: Sequence[Tensor]) -> list[complex]:
    places = defaultdict(list)
    for place, tensor in enumerate(tensors):
        places[tensor.dtype, tensor.device].append(place)
    sums: dict[int, complex] = {}
    for (dtype, device), own in places.items():
        whole, scalars = _scalars(len(own), dtype, device)
        for place, scalar in zip(own, scalars, strict=True):
            torch.sum(tensors[place].detach(), dim=None, out=scalar)
        sums.update(zip(own, whole.tolist(), strict=True))
    return [sums[place] for place in range(len(tensors))]


_TENSORS = ArrayKind(_sums, lambda tensor, inf: ~tensor.isfinite() if inf else tensor.isnan())


@kind_of.register(Tensor)
def _kind_of_tensor(item: Tensor) -> ArrayKind | None:
    is_plain = type(item) in (Tensor, nn.Parameter) and item.layout == torch.strided
    return _TENSORS if is_plain and item.dtype in _FLOATS and not item.is_meta else None

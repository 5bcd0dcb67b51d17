"""The zero gradients that `broadcast_optimizer_state` creates, which last until training begins."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from roundel.torch._collectives.sparse import sparse_zeros
from roundel.torch._reducer.registry import parameters_of

_placeholders: Any = WeakIdKeyDictionary()


def zero_gradient(parameter: Tensor, is_sparse: bool) -> Tensor:
    if is_sparse:
        return sparse_zeros(parameter, 1, parameter.device)
    return torch.zeros_like(parameter)


def install_zero_gradients(optimizer: Optimizer, model: nn.Module | None) -> None:
    """Give placeholders to the trainable parameters that have no gradient."""
    all_sparse = isinstance(optimizer, torch.optim.SparseAdam)
    sparse = {
        id(module.weight)
        for module in (model.modules() if model is not None else ())
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    }
    for parameter in parameters_of(optimizer.param_groups):
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = zero_gradient(parameter, all_sparse or id(parameter) in sparse)
            _placeholders[parameter.grad] = True


def drop_untouched(parameters: Iterable[Tensor]) -> None:
    """Remove placeholders that are still zero, or unused parameters would get weight decay."""
    if not _placeholders:
        return
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None or not _placeholders.pop(gradient, False):
            continue
        if not (gradient._nnz() if gradient.is_sparse else gradient.any()):
            parameter.grad = None

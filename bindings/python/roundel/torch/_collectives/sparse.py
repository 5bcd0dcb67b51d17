"""Allreduce of sparse tensors, by an allgather of their indices and values."""

from collections.abc import Callable

import torch
from torch import Tensor

from roundel import _core
from roundel._codes import Average, Sum
from roundel._process_sets import ProcessSet, global_process_set, rank_and_size_in
from roundel.torch._collectives.tensors import collectives


def sparse_zeros(like: Tensor, sparse_dim: int, device: torch.device) -> Tensor:
    indices = torch.empty((sparse_dim, 0), dtype=torch.int64, device=device)
    values = torch.empty((0, *like.shape[sparse_dim:]), dtype=like.dtype, device=device)
    return torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=False)


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Start an allreduce of a sparse COO tensor, with `Sum` or `Average`.

    Returns a function that waits for the result and returns it.
    """
    if not isinstance(tensor, Tensor) or not tensor.is_sparse:
        raise ValueError("sparse_allreduce_async needs a sparse COO tensor")
    if op not in (Average, Sum):
        raise ValueError(f"sparse tensors can be reduced with Average or Sum, not with op {op}")
    size, shape = rank_and_size_in(process_set)[1], tensor.shape
    own = tensor.detach().coalesce()
    parts = own.indices().t().contiguous(), own.values()
    handle = collectives.grouped_allgather_async(parts, name, process_set)
    results: list[Tensor] = []

    def result() -> Tensor:
        if not results:
            indices, values = _core.synchronize(handle)
            if op == Average:
                values = (values / size).to(values.dtype)
            joined = torch.sparse_coo_tensor(indices.t(), values, shape, check_invariants=False)
            # Coalesce, or a GPU would add repeated indices in any order and the replicas would
            # diverge.
            results.append(joined.coalesce())
        return results[0]

    return result

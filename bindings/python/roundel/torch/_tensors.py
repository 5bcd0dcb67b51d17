"""How the collectives make and read PyTorch's tensors."""

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from roundel import _core
from roundel._collectives import Collectives
from roundel.torch._shared_memory import refuse_sharing_in_flight


class _Torch(Collectives[Tensor]):
    is_torch = True
    empty_like = staticmethod(torch.empty_like)

    def readable(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise ValueError(f"expected a torch.Tensor, not {type(tensor).__name__}")
        return tensor.resolve_conj().resolve_neg()

    def empty(self, like: Tensor, shape: list[int]) -> Tensor:
        return like.new_empty(*shape)  # PyTorch parses integers far quicker than a sequence.

    def adopt(self, output: Tensor) -> Tensor:
        # On a GPU, only memory from PyTorch's own allocator follows record_stream.
        return output.clone() if output.is_cuda else output

    def row_counts(self, counts: list[int]) -> Tensor:
        dtype = torch.int32 if max(counts) < 2**31 else torch.int64
        return torch.tensor(counts, dtype=dtype, device="cpu")


_core.register_torch(Tensor, to_dlpack, torch.cuda.current_stream)
refuse_sharing_in_flight()
collectives = _Torch()

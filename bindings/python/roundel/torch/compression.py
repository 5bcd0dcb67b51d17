"""Ways to make gradients smaller on their way between ranks."""

from typing import Any

import torch
from torch import Tensor

from roundel import _codes

__all__ = [
    "BF16Compressor",
    "Compression",
    "Compressor",
    "FP16Compressor",
    "Int8Compressor",
    "NoneCompressor",
]


class Compressor:
    """The interface. What `compress` returns is reduced, and then given to `decompress`."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        raise NotImplementedError

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        raise NotImplementedError


class NoneCompressor(Compressor):
    """Leaves tensors as they are."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        return tensor


def _narrow(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, torch.dtype]:
    is_wide = tensor.is_floating_point() and tensor.element_size() > 2
    return tensor.to(dtype) if is_wide else tensor, tensor.dtype


class _CastCompressor(Compressor):
    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        return tensor.to(ctx)


class FP16Compressor(_CastCompressor):
    """float32 crosses between hosts as float16."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return _narrow(tensor, torch.float16)


class BF16Compressor(_CastCompressor):
    """float32 crosses between hosts as bfloat16."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return _narrow(tensor, torch.bfloat16)


class Int8Compressor(NoneCompressor):
    """float32 crosses between hosts in blocks of int8. All of that happens inside the runtime."""


class Compression:
    """The compressors that come with Roundel."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
    int8 = Int8Compressor


_CASTS: dict[type, int] = {
    FP16Compressor: _codes.FP16,
    BF16Compressor: _codes.BF16,
}


def _native_code(compressor: Any, *tensors: Tensor) -> int | None:
    """How the runtime can do a compressor's work on its own passes, or None if it cannot."""
    if compressor is NoneCompressor:
        return _codes.UNCOMPRESSED
    if compressor is Int8Compressor:
        return _codes.INT8
    if not isinstance(compressor, type) or any(t.dtype == torch.float64 for t in tensors):
        return None
    return _CASTS.get(compressor)


def _check_compressor(compression: Any) -> None:
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise ValueError(
            "compression must have compress and decompress, as Compression.fp16 does, "
            f"unlike {compression!r}"
        )
    kind = compression if isinstance(compression, type) else type(compression)
    if issubclass(kind, Compression.int8) and compression is not Compression.int8:
        raise ValueError(
            "pass Compression.int8 itself; the runtime does its work, so an instance or a subclass "
            "of it would compress nothing"
        )

"""Compressors, which make gradients smaller before they are sent."""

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
    """The base class for a compressor of your own."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        """Return the tensor to reduce, and a context for `decompress`."""
        raise NotImplementedError

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        """Turn the reduced tensor into the result. `ctx` is the context from `compress`."""
        raise NotImplementedError


class NoneCompressor(Compressor):
    """Sends tensors uncompressed."""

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
    """Sends float32 between hosts as float16."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return _narrow(tensor, torch.float16)


class BF16Compressor(_CastCompressor):
    """Sends float32 between hosts as bfloat16."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return _narrow(tensor, torch.bfloat16)


class Int8Compressor(NoneCompressor):
    """Sends float32 between hosts as blocks of int8.

    The runtime does this, so `compress` and `decompress` leave a tensor unchanged.
    """


class Compression:
    """The built-in compressors, for the `compression` argument."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
    int8 = Int8Compressor


_CASTS: dict[type, int] = {
    FP16Compressor: _codes.FP16,
    BF16Compressor: _codes.BF16,
}


def _native_code(compressor: Any, *tensors: Tensor) -> int | None:
    """Return the code with which the runtime compresses, or None if Python has to do it."""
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

"""Finds the parameters in which the ranks' replicas of a model have diverged."""

import hashlib
import zlib

import torch
from torch import Tensor, nn

from roundel._collectives.objects import allgather_object
from roundel._core import RoundelInternalError
from roundel._process_sets import ProcessSet, global_process_set

# A message lists at most this many groups of ranks, and this many ranks per group.
_MAX_SHOWN = 8


def check_replicas(
    model: nn.Module, process_set: ProcessSet = global_process_set, *, buffers: bool = False
) -> None:
    """Check that the model's parameters are bitwise equal on all ranks of the process set.

    If they are not, all ranks raise a `RoundelInternalError` that names the first one that differs.
    Every rank of the set must call it. Only checksums are sent. Buffers are compared only with
    `buffers=True`, since those of batch normalization differ by design.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"expected a torch.nn.Module, not {type(model).__name__}")
    own = {f"parameter {name!r}": _checksum(value) for name, value in model.named_parameters()}
    if buffers:
        own |= {f"buffer {name!r}": _checksum(value) for name, value in model.named_buffers()}
    digest = hashlib.sha256(repr(sorted(own.items())).encode()).digest()
    # A rank that has joined gives None.
    if len(set(allgather_object(digest, "replicas.digest", process_set)) - {None}) == 1:
        return
    gathered = allgather_object(own, "replicas.checksums", process_set)
    pairs = zip(process_set.ranks or [], gathered, strict=True)
    raise RoundelInternalError(_describe({rank: sums for rank, sums in pairs if sums is not None}))


def _checksum(tensor: Tensor) -> str:
    if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer) or tensor.is_meta:
        return "no values"
    flat = tensor.detach().to_dense().resolve_conj().cpu().contiguous().view(-1)
    # PyTorch calls a single element contiguous whatever its stride, but a dtype view needs stride
    # 1.
    octets = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{dtype} {list(tensor.shape)} with checksum {zlib.crc32(octets.data):08x}"


def _describe(checksums: dict[int, dict[str, str]]) -> str:
    names = dict.fromkeys(name for sums in checksums.values() for name in sums)
    diverged = [name for name in names if len({sums.get(name) for sums in checksums.values()}) > 1]
    ranks_by_value: dict[str, list[int]] = {}
    for rank, sums in checksums.items():
        ranks_by_value.setdefault(sums.get(diverged[0], "missing"), []).append(rank)
    groups = [
        f"{value} on rank{'s' * (len(ranks) > 1)} {_abridge(list(map(str, ranks)), ', ')}"
        for value, ranks in sorted(ranks_by_value.items(), key=lambda item: -len(item[1]))
    ]
    return (
        f"{diverged[0]} differs between ranks: it is {_abridge(groups, '; ')}. It is the first of "
        f"{len(diverged)} that differ, among {len(names)}. Start all ranks from one state with "
        "broadcast_parameters and broadcast_optimizer_state, and let all take the same steps"
    )


def _abridge(items: list[str], separator: str) -> str:
    left_out = len(items) - _MAX_SHOWN
    return separator.join(items[:_MAX_SHOWN]) + (f" and {left_out} more" if left_out > 0 else "")

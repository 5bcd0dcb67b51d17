"""Converts between an optimizer's plain `state_dict()` and the ranks' shards of it.

docs/reference/formats.md describes a shard. Nothing here communicates.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel.torch._sharded.partition import Order, Partition, flatten, unflatten

FORMAT, VERSION = "roundel-optimizer-shard", 1

State = dict[str, Any]
# A parameter's shape, and the order of its elements.
TensorMeta = tuple[tuple[int, ...], Order]


def is_array(value: Any) -> bool:
    """Whether an entry of the state holds a value for each element, unlike a step count."""
    return isinstance(value, Tensor) and value.dim() > 0


def shard_of_state(state: State, meta: TensorMeta, partition: Partition) -> State:
    """Return one rank's shard of a parameter's state, as a copy.

    A scalar parameter is not flattened, since all its state looks like a step count.
    """
    shape, order = meta
    start, stop = partition.bounds(math.prod(shape))
    own = {}
    for key, value in state.items():
        if is_array(value):
            if value.shape != shape:
                raise ValueError(
                    f"the state {key!r} has the shape {list(value.shape)}, but its parameter has "
                    f"{list(shape)}"
                )
            value = flatten(value, order)[start:stop]
        own[key] = value.clone() if isinstance(value, Tensor) else value
    return own if partition.has_state_for(math.prod(shape)) else {}


def make_shard(plain: State, metas: Sequence[TensorMeta], partition: Partition, step: int) -> State:
    """Add the header to what `Optimizer.state_dict` returns for one rank's part."""
    parameters = [{"shape": list(shape), "order": list(order)} for shape, order in metas]
    header = {"format": FORMAT, "version": VERSION, "rank": partition.rank, "size": partition.size}
    return header | {"step": step, "parameters": parameters, "shard": plain}


def step_of(shard: State) -> int:
    """Without a "step" key, use the step counts of the parameters that all ranks have state for."""
    if "step" in shard:
        return int(shard["step"])
    states, sizes = shard["shard"]["state"], (math.prod(shape) for shape, _ in metas_of(shard))
    return max_step(states.get(i, {}) for i, size in enumerate(sizes) if size >= shard["size"])


def max_step(states: Iterable[Any]) -> int:
    counts = (state.get("step", 0) for state in states if isinstance(state, Mapping))
    return max((int(count) for count in counts if not is_array(count)), default=0)


def check_one_step(steps: Sequence[int]) -> None:
    for rank, step in enumerate(steps):
        if step != steps[0]:
            raise ValueError(
                f"the shards are not from one step: rank 0's is from step {steps[0]}, but rank "
                f"{rank}'s from step {step}"
            )


def metas_of(shard: State) -> list[TensorMeta]:
    return [(tuple(each["shape"]), tuple(each["order"])) for each in shard["parameters"]]


def check_shard(shard: Any) -> None:
    if not isinstance(shard, Mapping) or shard.get("format") != FORMAT:
        raise ValueError(
            f"expected what shard_state_dict() returns, not this {type(shard).__name__}"
        )
    if shard["version"] > VERSION:
        raise ValueError(
            f"the optimizer's shard has version {shard['version']}, but this Roundel reads up to "
            f"{VERSION}"
        )


def merge_optimizer_shards(shards: Iterable[State]) -> State:
    """Merge every rank's `shard_state_dict()` into the plain optimizer's `state_dict()`.

    The shards may be in any order. It needs no running job, and the result is in host memory.
    """
    ordered = _in_order(list(shards))
    merged = dict(ordered[0]["shard"])
    merged["state"] = dict(merged["state"])
    for index, (shape, order) in enumerate(metas_of(ordered[0])):
        owners = [
            s for s in ordered if Partition(s["rank"], s["size"]).has_state_for(math.prod(shape))
        ]
        parts = [shard["shard"]["state"].get(index, {}) for shard in owners]
        for rank, part in enumerate(parts):
            if _numbers_in(part) != _numbers_in(parts[0]):
                raise ValueError(
                    f"the shards are not from one step: the state of parameter {index} is "
                    f"{_numbers_in(parts[0])} on rank 0, but {_numbers_in(part)} on rank {rank}"
                )
        if parts[0]:
            merged["state"][index] = {
                key: unflatten(torch.cat([part[key].cpu() for part in parts]), shape, order)
                if is_array(value)
                else on_host(value)
                for key, value in parts[0].items()
            }
    check_one_step([step_of(shard) for shard in ordered])
    return merged


def on_host(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value


def _numbers_in(state: State) -> State:
    return {
        key: "an array" if is_array(value) else value.item() if isinstance(value, Tensor) else value
        for key, value in state.items()
    }


def _in_order(shards: list[State]) -> list[State]:
    for shard in shards:
        check_shard(shard)
    shards.sort(key=lambda shard: shard["rank"])
    partitions = [(shard["rank"], shard["size"]) for shard in shards]
    if not shards or partitions != [(rank, len(shards)) for rank in range(len(shards))]:
        given = ", ".join(f"rank {rank} of {size}" for rank, size in partitions)
        raise ValueError(f"every rank's shard is needed once, but there is {given or 'none'}")
    if any(shard["parameters"] != shards[0]["parameters"] for shard in shards):
        raise ValueError("the shards are of optimizers with different parameters")
    return shards

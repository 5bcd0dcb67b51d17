"""Checks the arguments of `DistributedOptimizer`."""

import math
import operator
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from roundel._codes import Adasum, Average, Max, Min, Product, Sum
from roundel.torch.compression import Compression, _check_compressor


def check_passes(passes: Any) -> int:
    if isinstance(passes, float) and passes.is_integer():  # As from batch / micro_batch.
        passes = int(passes)
    if not hasattr(passes, "__index__") or passes < 1:
        raise ValueError(f"backward_passes_per_step must be a positive integer, not {passes!r}")
    return operator.index(passes)


def check_skips(limit: Any, op: int) -> int:
    if isinstance(limit, bool) or not hasattr(limit, "__index__") or limit < 0:
        raise ValueError(
            f"skip_nonfinite must be the number of skipped steps in a row at which to stop, or 0 "
            f"to skip none, not {limit!r}"
        )
    if limit and op == Adasum:
        raise ValueError(
            "skip_nonfinite cannot be used with op=Adasum, where each rank steps before the ranks "
            "communicate; use a GradScaler, or ROUNDEL_CHECK_FINITE"
        )
    return operator.index(limit)


def check_reduction(op: int, predivide: float, compression: Any, sync: str) -> None:
    # The ops of torch.distributed compare equal to integers, which mean other ops here.
    if (
        not isinstance(op, int)
        or isinstance(op, bool)
        or op not in (Average, Sum, Adasum, Min, Max, Product)
    ):
        raise ValueError(f"op must be Average, Sum, Adasum, Min, Max or Product, not {op!r}")
    if not 0 < predivide < math.inf:
        raise ValueError(f"gradient_predivide_factor must be positive, not {predivide!r}")
    if predivide != 1 and op != Average:
        raise ValueError("gradient_predivide_factor needs op=Average")
    _check_compressor(compression)
    if compression is Compression.int8 and op not in (Average, Sum):
        raise ValueError("Compression.int8 needs op=Average or op=Sum; use Compression.bf16")
    if sync not in ("backward", "step"):
        raise ValueError(f"sync must be 'backward' or 'step', not {sync!r}")


def check_names(
    named_parameters: Iterable[tuple[str, Tensor]] | None, param_groups: list[dict[str, Any]]
) -> dict[Tensor, str]:
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    for pair in pairs:
        if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], Tensor)):
            raise ValueError(
                "named_parameters must hold (name, parameter) tuples, as model.named_parameters() "
                f"does, but has a {type(pair).__name__}"
            )
    repeated = [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]
    if repeated:
        raise ValueError(f"named_parameters repeats the names {repeated}")
    names = {parameter: name for name, parameter in pairs}
    for number, group in enumerate(param_groups):
        for index, parameter in enumerate(group["params"]):
            if parameter not in names:
                raise ValueError(
                    f"named_parameters lacks parameter {index} of the optimizer's group {number}"
                )
    return names


def check_groups(groups: Any, num_groups: int, parameters: list[Tensor]) -> list[list[Tensor]]:
    if num_groups:
        warnings.warn("num_groups is deprecated; pass groups", DeprecationWarning, stacklevel=3)
        groups = num_groups if groups is None else groups
    if groups is None:
        return []
    if isinstance(groups, int) and groups > 0:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        length = max(1, math.ceil(len(trained) / groups))
        return [trained[start : start + length] for start in range(0, len(trained), length)]
    malformed = ValueError("groups must be a positive integer or a list of lists of parameters")
    if not _is_collection(groups) or not all(map(_is_collection, groups := list(groups))):
        raise malformed
    lists = [list(group) for group in groups]
    members = [member for group in lists for member in group]
    if not all(isinstance(member, Tensor) for member in members):
        raise malformed
    if len(set(members)) < len(members):
        raise ValueError("a parameter appears more than once in groups")
    return lists


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, Tensor | str)

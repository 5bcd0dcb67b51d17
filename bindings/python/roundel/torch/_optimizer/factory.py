"""`DistributedOptimizer`."""

from collections.abc import Iterable
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer

from roundel import _core
from roundel._codes import Adasum, Average
from roundel._process_sets import ProcessSet, global_process_set
from roundel.torch._optimizer import arguments, join
from roundel.torch._optimizer.adasum import AdasumMixin
from roundel.torch._optimizer.distributed import DistributedMixin
from roundel.torch._optimizer.mixin import add_mixin
from roundel.torch._optimizer.skip_nonfinite import NonFiniteSkipper
from roundel.torch._reducer.client import ReducerClient
from roundel.torch._reducer.reducers import reducer_of
from roundel.torch._reducer.registry import parameters_of
from roundel.torch._reducer.synchronizer import GradientSynchronizer
from roundel.torch.compression import Compression


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    sync: Literal["backward", "step"] = "backward",
    skip_nonfinite: int = 0,
) -> Any:
    """Make `optimizer` reduce its gradients across the ranks during the backward pass.

    It changes the optimizer in place, and returns it. Every rank of the process set must wrap the
    same optimizers in the same order. `named_parameters` gives the names that errors and timelines
    use.

    With `sync="backward"`, the gradients are reduced by the time `backward()` returns. With
    `sync="step"`, `step()` or `synchronize()` waits for them. The first `backward_passes_per_step -
    1` passes of each step accumulate locally.

    With `op=Adasum`, each rank steps on its own gradients, and the steps are combined. With
    `skip_nonfinite=N`, all ranks skip a step whose gradients hold a NaN or Inf, and the N-th such
    step in a row raises `NonFiniteError`.

    The gradients are divided by `gradient_predivide_factor` before averaging, and multiplied by it
    afterwards. `groups` replaces the buckets with lists of parameters, or with that many lists;
    `num_groups` is its deprecated name. `sparse_as_dense` makes sparse gradients dense.
    """
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
    # Not checked by class, since the `horovod` alias passes a copy with the plain class.
    if getattr(vars(optimizer).get("_client"), "is_sharded", False):
        raise ValueError(
            "the optimizer is a ShardedOptimizer, which already reduces its gradients and holds "
            "only this rank's part of the state; use one of the two, on a plain optimizer"
        )
    _core.rank()  # Raises before init.
    arguments.check_reduction(op, gradient_predivide_factor, compression, sync)
    passes = arguments.check_passes(backward_passes_per_step)
    skips = arguments.check_skips(skip_nonfinite, op)
    names = arguments.check_names(named_parameters, optimizer.param_groups)
    buckets = arguments.check_groups(groups, num_groups, parameters_of(optimizer.param_groups))

    predivide, waits = gradient_predivide_factor, sync == "backward"
    name = reducer_of(process_set).name_optimizer()
    client = ReducerClient(
        process_set, name, op, compression, predivide, sparse_as_dense, waits, passes, bool(skips)
    )
    if op == Adasum:
        add_mixin(AdasumMixin, optimizer)
        vars(optimizer).update(
            _synchronizer=GradientSynchronizer(client, {}, []),
            _deltas={},
            backward_passes_per_step=passes,
        )
    else:
        synchronizer = GradientSynchronizer(client, names, optimizer.param_groups, buckets)
        add_mixin(DistributedMixin, optimizer)
        vars(optimizer).update(
            _synchronizer=synchronizer, _skipper=NonFiniteSkipper(skips) if skips else None
        )
    join.register(optimizer)
    vars(optimizer).update(
        _parameter_names=names,
        op=op,
        gradient_predivide_factor=predivide,
        sparse_as_dense=sparse_as_dense,
        process_set=process_set,
    )
    return optimizer

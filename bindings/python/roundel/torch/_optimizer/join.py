"""Updates a rank after `join`, since its optimizers have missed the other ranks' steps."""

import gc
import weakref
from collections import Counter
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from roundel import _core
from roundel._codes import Adasum
from roundel._collectives.objects import allgather_object, broadcast_object
from roundel._runtime import lifecycle
from roundel.torch._reducer.reducers import ProcessSetReducer, all_reducers
from roundel.torch._reducer.registry import parameters_of
from roundel.torch._replicas.broadcast import broadcast_state_of, broadcast_tensors

_GradScaler: type = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
# By their reducer and their number in it.
optimizers: weakref.WeakValueDictionary[tuple[ProcessSetReducer, int], Any]
optimizers = weakref.WeakValueDictionary()


def register(optimizer: Any) -> None:
    client = optimizer._synchronizer.client
    optimizers[client.reducer, client.number] = optimizer


def _complete_passes() -> None:
    """Finish any pass that has begun to communicate, so that all its gradients count."""
    for reducer in all_reducers():
        numbers = [client.number for client in reducer.live_clients()]
        if pending := list(filter(reducer.native.is_pending, numbers)):
            reducer.native.reduce(pending)


def _update_joined_ranks() -> None:
    for reducer in filter(lambda each: each.is_active, all_reducers()):
        own = {number: each for (owner, number), each in optimizers.items() if owner is reducer}
        counts = {number: each._synchronizer.client.steps for number, each in own.items()}
        all_counts = allgather_object(counts, "optimizer.steps", reducer.process_set)
        for number in sorted(set(own).intersection(*all_counts)):
            steps = [each[number] for each in all_counts]
            if min(steps) < max(steps):
                source = (reducer.process_set.ranks or [])[steps.index(max(steps))]
                _copy_optimizer(own[number], source)
                own[number]._synchronizer.client.steps = max(steps)


def _copy_optimizer(optimizer: Any, source: int) -> None:
    client = optimizer._synchronizer.client
    process_set = client.process_set
    # Frozen parameters that no step has changed may differ between ranks on purpose.
    parameters = parameters_of(optimizer.param_groups)
    is_trained = [p.requires_grad or p.grad is not None or p in optimizer.state for p in parameters]
    is_trained = broadcast_object(is_trained, source, "optimizer.trained", process_set)
    trained = (p for p, is_own in zip(parameters, is_trained, strict=True) if is_own)
    ready = (p for p in trained if not isinstance(p, torch.nn.UninitializedParameter))
    broadcast_tensors(
        process_set, ((f"optimizer.weights.{i}", p) for i, p in enumerate(ready)), source
    )
    if client.op != Adasum:  # With Adasum, each rank has its own state and gradients.
        broadcast_state_of(process_set, optimizer, source)
        client.reducer.native.copy_gradients(client.number, source)
    _copy_schedulers_and_scaler(optimizer, source)


def _copy_schedulers_and_scaler(optimizer: Any, source: int) -> None:
    """Copy the schedulers, the scaler and the count of skipped steps, which are behind too."""
    process_set, is_source = optimizer._synchronizer.client.process_set, _core.rank() == source
    stateful = _schedulers_of(optimizer)
    if (scaler := _scaler_of(optimizer, is_source)) is not None:
        stateful["scaler"] = scaler
    skipper = getattr(optimizer, "_skipper", None)
    own = {key: each.state_dict() for key, each in stateful.items()} if is_source else {}
    states, skips = broadcast_object((own, skipper), source, "optimizer.schedulers", process_set)
    if is_source:
        return
    for key in states.keys() & stateful.keys():
        stateful[key].load_state_dict(states[key])
    if skipper is not None:
        vars(skipper).update(vars(skips))


def _scaler_of(optimizer: Any, is_source: bool) -> Any:
    """A rank that joined before its first step never saw the scaler, but probably has only one."""
    if getattr(optimizer, "_scaler", None) is not None:
        return optimizer._scaler()
    found = [] if is_source else [o for o in gc.get_objects() if issubclass(type(o), _GradScaler)]
    return found[0] if len(found) == 1 else None


def _schedulers_of(optimizer: Optimizer) -> dict[str, Any]:
    """Search the heap for the optimizer's schedulers, and return them by class name.

    Schedulers that share a class name cannot be matched across ranks, and are left out.
    """
    found = [
        each
        for each in gc.get_objects()
        if issubclass(type(each), LRScheduler | ReduceLROnPlateau)
        and getattr(getattr(each, "optimizer", None), "state", None) is optimizer.state
    ]
    counts = Counter(type(each).__name__ for each in found)
    return {type(each).__name__: each for each in found if counts[type(each).__name__] == 1}


lifecycle.before_join.append(_complete_passes)
lifecycle.after_join.append(_update_joined_ranks)

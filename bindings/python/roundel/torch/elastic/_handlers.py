"""The handlers that save the objects of a `TorchState`, and restore them in place."""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel.elastic._copies import copy_of
from roundel.elastic._nan_check import StateArray, arrays_in
from roundel.elastic._serialize import Shared, broadcast_state, dump_attributes, load_attributes
from roundel.torch._optimizer.distributed import DistributedMixin
from roundel.torch._reducer.registry import parameters_of
from roundel.torch._replicas.broadcast import broadcast_optimizer_state, broadcast_parameters
from roundel.torch._replicas.load_in_place import load_in_place
from roundel.torch.elastic._model_structure import ModelStructure, apply_changes
from roundel.torch.elastic._param_groups import ParamGroups, apply_groups, has_lost_parameters
from roundel.torch.elastic.sampler import ElasticSampler


class StateHandler:
    """Saves, restores and synchronizes one object of a `TorchState`, which it holds as `value`.

    A subclass implements `save`, `restore` and `sync`, and may implement `reset`.
    """

    root_rank = 0

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        """Save a copy of the object's state in memory, without communicating."""
        raise NotImplementedError

    def restore(self) -> None:
        """Return the object to the state that `save` copied last."""
        raise NotImplementedError

    def sync(self) -> None:
        """Give every rank the object's state from the rank `self.root_rank`."""
        raise NotImplementedError

    def reset(self) -> None:
        """Adapt to a new rank and size, after the job's membership has changed."""

    def set_value(self, value: Any) -> None:
        """Replace the object, and save its state."""
        self.value = value
        self.save()

    def _export(self) -> Any:
        """Return the saved copy, for a file or for another rank."""
        return dump_attributes(self, ("value", "root_rank", "_origin", "_structure"))

    def _import(self, exported: Any) -> None:
        self.save()  # Creates the objects that `load_attributes` fills.
        load_attributes(self, exported)
        self.restore()

    def _arrays(self, name: str) -> Iterator[StateArray]:
        yield from ()

    def _parts(self, is_saved: bool) -> dict[str, Any]:
        """Return the parts that other objects may refer to, by their paths in this one."""
        return {"": self.value}

    def _changes(self, is_saved: bool, shared: Shared) -> Any:
        """Describe how the object's structure differs from what every worker starts with."""

    def _apply(self, changes: Any, shared: Shared) -> None:
        """Give the object the structure that `_changes` described."""

    def _inherit_origin(self, predecessor: "StateHandler") -> None:
        """Keep the first structure of a replaced object, since new workers start with that."""


class _StateDictHandler(StateHandler):
    """For anything with `state_dict` and `load_state_dict`, such as a scheduler."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._saved: Any = None
        self.save()

    def save(self) -> None:
        self._saved = copy_of(self.value.state_dict(), self._saved)

    def restore(self) -> None:
        self._load(self._saved)

    def _load(self, saved: Any) -> None:
        self.value.load_state_dict(copy_of(saved))

    def sync(self) -> None:
        own = self.value.state_dict()
        self.value.load_state_dict(broadcast_state(own, self.root_rank, "elastic.state_dict"))

    def reset(self) -> None:
        # Otherwise a GradScaler would treat the abandoned step's gradients as already unscaled.
        getattr(self.value, "_per_optimizer_states", {}).clear()

    def _has_own_save(self) -> bool:
        return type(self).save.__module__ != __name__

    def _export(self) -> Any:
        return super()._export() if self._has_own_save() else self._saved

    def _import(self, exported: Any) -> None:
        if self._has_own_save():
            self.save()  # Otherwise `restore` would bring back the old structure.
            super()._import(exported)
        else:
            self._load(exported)

    def _arrays(self, name: str) -> Iterator[StateArray]:
        return arrays_in(name, self.value.state_dict(), self._saved)


class ModelStateHandler(_StateDictHandler):
    """The handler for a `torch.nn.Module`.

    It keeps the `state_dict`, and also the submodules and which parameters are frozen.
    """

    def __init__(self, model: nn.Module) -> None:
        self._structure = ModelStructure(model)
        self._origin = self._structure.description
        super().__init__(model)

    def save(self) -> None:
        self._structure = ModelStructure(self.value)
        super().save()

    def restore(self) -> None:
        self._structure.restore()
        super().restore()

    def _load(self, saved: Any) -> None:
        # `load_state_dict` copies tensors, but passes a module's extra state on without a copy.
        saved = copy.copy(saved)
        saved.update(copy_of(_extra_state(saved)))
        self.value.load_state_dict(saved)

    def sync(self) -> None:
        state = self.value.state_dict()
        extra = _extra_state(state)
        tensors = {key: value for key, value in state.items() if key not in extra}
        broadcast_parameters(tensors, self.root_rank)
        state.update(broadcast_state(extra, self.root_rank, "elastic.extra_state"))
        self.value.load_state_dict(state)

    def _arrays(self, name: str) -> Iterator[StateArray]:
        saved = self._saved or {}
        for key, live in self.value.state_dict(keep_vars=True).items():
            if isinstance(live, Tensor):
                yield StateArray(f"{name}.{key}", live, saved.get(key), True, live.requires_grad)

    def _structure_now(self, is_saved: bool) -> ModelStructure:
        return self._structure if is_saved else ModelStructure(self.value)

    def _parts(self, is_saved: bool) -> dict[str, Any]:
        return self._structure_now(is_saved).parts()

    def _changes(self, is_saved: bool, shared: Shared) -> Any:
        return self._structure_now(is_saved).changes_since(self._origin)

    def _apply(self, changes: Any, shared: Shared) -> None:
        apply_changes(self.value, self._origin, changes)

    def _inherit_origin(self, predecessor: StateHandler) -> None:
        if isinstance(predecessor, ModelStateHandler):
            self._origin = predecessor._origin


def _extra_state(state: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in state.items()
        if key.endswith("_extra_state") or not isinstance(value, Tensor)
    }


class OptimizerStateHandler(_StateDictHandler):
    """The handler for an optimizer. It keeps the `state_dict` and the parameter groups."""

    def __init__(self, optimizer: Optimizer) -> None:
        if getattr(optimizer, "_is_sharded", False):
            raise ValueError(
                "a TorchState cannot hold a sharded optimizer, since a lost rank takes its shard "
                "with it; use DistributedOptimizer"
            )
        self._structure = ParamGroups(optimizer)
        # None once it has taken another rank's groups, which may differ only in parameter names.
        self._origin: ParamGroups | None = self._structure
        super().__init__(optimizer)

    def save(self) -> None:
        self._structure = ParamGroups(self.value)
        super().save()

    def restore(self) -> None:
        self._structure.restore()
        super().restore()

    def _load(self, saved: Any) -> None:
        # `load_state_dict` keeps the tensors that it is given, so refill the optimizer's own.
        load_in_place(self.value, copy_of(saved, self.value.state_dict()))

    def sync(self) -> None:
        broadcast_optimizer_state(self.value, self.root_rank)

    def _arrays(self, name: str) -> Iterator[StateArray]:
        """Avoids `state_dict`, which would copy the int8 residuals."""
        saved = (self._saved or {}).get("state", {})
        parameters = parameters_of(self.value.param_groups)
        live = {i: self.value.state.get(p, {}) for i, p in enumerate(parameters)}
        yield from arrays_in(f"{name}.state", live, saved, is_trained=True)
        for i, group in enumerate(self.value.param_groups):
            for key, value in group.items():
                if isinstance(value, float) and math.isnan(value):
                    yield StateArray(
                        f"{name}.param_groups[{i}][{key!r}]", np.array(value), None, True
                    )

    def _changes(self, is_saved: bool, shared: Shared) -> Any:
        groups = self._structure if is_saved else ParamGroups(self.value)
        is_unchanged = self._origin is not None and groups.ids() == self._origin.ids()
        return {"is_changed": not is_unchanged, "groups": groups.describe(shared)}

    def _apply(self, changes: Any, shared: Shared) -> None:
        if changes["is_changed"] or has_lost_parameters(self.value, changes["groups"], shared):
            apply_groups(self.value, changes["groups"], shared)
            self._origin = None
            if isinstance(self.value, DistributedMixin):
                self.value._synchronizer.register_new_parameters(self.value.param_groups)
                self.value._synchronizer.has_changed = True

    def _parts(self, is_saved: bool) -> dict[str, Any]:
        # With the `horovod` alias, the wrapped optimizer is a separate object.
        return {"wrapped": getattr(self.value, "_original", self.value), "": self.value}

    def _inherit_origin(self, predecessor: StateHandler) -> None:
        if isinstance(predecessor, OptimizerStateHandler):
            self._origin = predecessor._origin


class SamplerStateHandler(_StateDictHandler):
    """The handler for an `ElasticSampler`. It redivides the epoch when the job's size changes."""

    def __init__(self, sampler: ElasticSampler) -> None:
        super().__init__(sampler)

    def reset(self) -> None:
        self.value.reset()


_registry: list[tuple[type, type[StateHandler]]] = [
    (nn.Module, ModelStateHandler),
    (Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> list[tuple[type, type[StateHandler]]]:
    """Return the list of (type, handler class) pairs. A value gets the first that matches it."""
    return _registry


def set_handler_registry(registry: Iterable[tuple[type, type[StateHandler]]]) -> None:
    """Replace the list of (type, handler class) pairs, to add or override handlers."""
    global _registry
    _registry = list(registry)


def handler_class_for(value: Any) -> type[StateHandler] | None:
    for kind, handler in _registry:
        if isinstance(value, kind):
            return handler
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return _StateDictHandler if all(map(callable, methods)) else None

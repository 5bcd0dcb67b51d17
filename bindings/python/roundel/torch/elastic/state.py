"""`TorchState`, which keeps models, optimizers and the like through their handlers."""

from collections.abc import Container, Hashable, Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from roundel import _core
from roundel._collectives.objects import allgather_object, broadcast_object
from roundel.elastic import ObjectState
from roundel.elastic._nan_check import StateArray
from roundel.elastic._serialize import loads, try_dumps
from roundel.elastic._state import commit_lock
from roundel.torch.elastic import _arrays  # noqa: F401
from roundel.torch.elastic._handlers import (
    ModelStateHandler,
    OptimizerStateHandler,
    SamplerStateHandler,
    StateHandler,
    get_handler_registry,
    handler_class_for,
    set_handler_registry,
)

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]

Handlers = dict[str, StateHandler]


class TorchState(ObjectState):
    """The state of a PyTorch job. Each argument becomes an attribute.

    Models, optimizers, samplers and other objects with a `state_dict` are restored in place, so
    references to them stay valid. Other values are copied.
    """

    def __init__(
        self, model: nn.Module | None = None, optimizer: Optimizer | None = None, **kwargs: Any
    ) -> None:
        self._handlers: Handlers = {}
        # As of the last commit. The training function may have assigned other objects since.
        self._saved_handlers: Handlers = {}
        super().__init__()
        for name, value in {"model": model, "optimizer": optimizer, **kwargs}.items():
            self._declare(name, value)
        # The classes of the objects that every worker creates itself.
        self._first_kinds = _kinds(self._handlers)
        super().save()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_declared", ()) or name in vars(self).get("_handlers", ()):
            self._set_handler(name, value)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        self._handlers.pop(name, None)

    def _set_handler(self, name: str, value: Any) -> None:
        """Give the value a handler. Outside the training function, assigning it also saves it."""
        kind, old = handler_class_for(value), self._handlers.get(name)
        if kind is None:
            self._handlers.pop(name, None)
        elif old is not None and type(old) is kind and not self._is_running:
            old.set_value(value)
        elif old is None or old.value is not value:
            self._handlers[name] = kind(value)
            if old is not None:
                self._handlers[name]._inherit_origin(old)
        if kind is not None and not self._is_running:
            self._saved_handlers[name] = self._handlers[name]
            self._saved_state.pop(name, None)

    def _can_hold(self, value: Any) -> bool:
        """Not everything with a `state_dict` qualifies, since a data loader's differs by rank."""
        kinds = (LRScheduler, ReduceLROnPlateau, *(kind for kind, _ in get_handler_registry()))
        is_object = isinstance(value, kinds) and not getattr(value, "_is_sharded", False)
        return is_object or super()._can_hold(value)

    def _track_new_attributes(self) -> None:
        super()._track_new_attributes()
        for name in self._added:
            if name not in self._handlers and (kind := handler_class_for(getattr(self, name))):
                self._handlers[name] = kind(getattr(self, name))

    def _object_names(self) -> list[str]:
        return list(self._handlers)

    def save(self) -> None:
        with commit_lock:
            super().save()
            for handler in self._handlers.values():
                handler.save()
            self._saved_handlers = self._handlers.copy()

    def restore(self) -> None:
        self._handlers = self._saved_handlers.copy()
        for name, handler in _models_first(self._handlers):
            object.__setattr__(self, name, handler.value)
            handler.restore()
        super().restore()

    def sync(self) -> None:
        source = self._source or 0
        self._track_new_attributes()
        all_kinds = allgather_object(_kinds(self._handlers), "elastic.objects")
        missing = {
            name
            for name, kind in all_kinds[source].items()
            if any(kinds.get(name) != kind for kinds in all_kinds)
        }
        is_source = _core.rank() == source
        structure = self._describe(False, missing) if is_source else None
        structure = broadcast_object(structure, source, "elastic.structure")
        if not is_source:
            self._restructure(structure)
        for name in sorted(self._handlers):
            self._handlers[name].root_rank = source
            self._handlers[name].sync()
        super().sync()

    def reset(self) -> None:
        for handler in self._handlers.values():
            handler.reset()

    def _arrays(self) -> Iterator[StateArray]:
        for name, handler in self._handlers.items():
            yield from handler._arrays(f"state.{name}")
        yield from super()._arrays()

    def _export(self) -> dict[str, Any]:
        handlers = self._saved_handlers
        later = {n for n, kind in _kinds(handlers).items() if self._first_kinds.get(n) != kind}
        return super()._export() | {
            "first_kinds": self._first_kinds,
            "structure": self._describe(True, later),
            "objects": {name: handler._export() for name, handler in handlers.items()},
        }

    def _import(self, exported: dict[str, Any]) -> None:
        self._check_declared(exported)
        if (theirs := exported.get("first_kinds")) != self._first_kinds:
            raise ValueError(f"its state has {theirs}, but this program's has {self._first_kinds}")
        self._restructure(exported["structure"])
        for name, handler in _models_first(self._handlers):
            handler._import(exported["objects"][name])
        super()._import(exported)

    def _describe(self, is_saved: bool, missing: Container[str]) -> list[dict[str, Any]]:
        """Describe the objects, in an order in which each refers only to parts of earlier ones."""
        shared: dict[Hashable, Any] = {}
        described = []
        for name, handler in _models_first(self._saved_handlers if is_saved else self._handlers):
            entry: dict[str, Any] = {"name": name, "kind": _kind(handler), "pickle": None}
            if name in missing:
                entry["pickle"] = try_dumps(handler.value, shared)
            described.append(entry | {"changes": handler._changes(is_saved, shared)})
            shared |= {(name, path): part for path, part in handler._parts(is_saved).items()}
        return described

    def _restructure(self, described: list[dict[str, Any]]) -> None:
        for name in self._handlers.keys() - {entry["name"] for entry in described}:
            delattr(self, name)
        shared: dict[Hashable, Any] = {}
        for entry in described:
            name = entry["name"]
            if name not in self._handlers or _kind(self._handlers[name]) != entry["kind"]:
                self._receive_object(entry, shared)
            handler = self._handlers[name]
            handler._apply(entry["changes"], shared)
            shared |= {(name, path): part for path, part in handler._parts(False).items()}

    def _receive_object(self, entry: dict[str, Any], shared: dict[Hashable, Any]) -> None:
        name = entry["name"]
        if entry["pickle"] is None:
            raise _core.RoundelInternalError(
                f"state.{name} has become a {entry['kind']}, which this rank lacks and which "
                "cannot be pickled; make it before the elastic function is called"
            )
        value = loads(entry["pickle"], shared)
        self._set_handler(name, value)
        object.__setattr__(self, name, value)
        if name not in (*self._declared, *self._added):
            self._added.append(name)


def _kind(handler: StateHandler) -> str:
    return type(handler.value).__name__


def _kinds(handlers: Handlers) -> dict[str, str]:
    return {name: _kind(handler) for name, handler in handlers.items()}


def _models_first(handlers: Handlers) -> list[tuple[str, StateHandler]]:
    """Optimizers refer to the parameters of models, and schedulers to optimizers."""

    def sort_key(item: tuple[str, StateHandler]) -> tuple[bool, bool, str]:
        value = item[1].value
        return not isinstance(value, nn.Module), not isinstance(value, Optimizer), item[0]

    return sorted(handlers.items(), key=sort_key)

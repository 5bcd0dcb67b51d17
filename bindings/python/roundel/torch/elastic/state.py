"""`TorchState`, and the handlers that keep its objects' state and put it back in place."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel._objects import broadcast_object
from roundel.elastic import ObjectState
from roundel.elastic._copies import copy_of, refill
from roundel.torch._state import broadcast_optimizer_state, broadcast_parameters, load_exactly
from roundel.torch.elastic.sampler import ElasticSampler

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]


@refill.register(Tensor)
@torch.inference_mode(False)  # A buffer that was made in that mode could not be refilled.
def _refill_tensor(item: Tensor, spare: Any) -> Tensor | None:
    if type(item) not in (Tensor, nn.Parameter):
        return None
    if item.layout == torch.strided and _kind_of(spare) == _kind_of(item):
        spare.detach().copy_(item.detach())
    else:
        spare = item.detach().clone()
        if type(item) is nn.Parameter:
            spare = nn.Parameter(spare, requires_grad=False)
    made: Tensor = spare.requires_grad_(item.requires_grad and item.is_leaf)
    return made


def _kind_of(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.is_quantized:
        return id(value)
    return type(value), value.layout, value.shape, value.dtype, value.device


class StateHandler:
    """Saves, restores and spreads one object. `sync` takes the state from `root_rank`."""

    root_rank = 0

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        """Adapt to a new rank and size."""

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class _StateDictHandler(StateHandler):
    """For anything with `state_dict` and `load_state_dict`, such as a scheduler."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._saved: Any = None
        self.save()

    def save(self) -> None:
        self._saved = copy_of(self.value.state_dict(), self._saved)

    def restore(self) -> None:
        self.value.load_state_dict(copy_of(self._saved))

    def sync(self) -> None:
        own = self.value.state_dict()
        self.value.load_state_dict(broadcast_object(own, self.root_rank, "elastic.state_dict"))

    def reset(self) -> None:
        # A GradScaler would take the abandoned step's gradients for unscaled already.
        getattr(self.value, "_per_optimizer_states", {}).clear()


class ModelStateHandler(_StateDictHandler):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)

    def restore(self) -> None:
        # Loading copies the tensors, but hands a module's extra state over as it is.
        saved = copy.copy(self._saved)
        saved.update(copy_of(_extra_state(saved)))
        self.value.load_state_dict(saved)

    def sync(self) -> None:
        state = self.value.state_dict()
        extra = _extra_state(state)
        tensors = {key: value for key, value in state.items() if key not in extra}
        broadcast_parameters(tensors, self.root_rank)
        state.update(broadcast_object(extra, self.root_rank, "elastic.extra_state"))
        self.value.load_state_dict(state)


def _extra_state(state: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in state.items()
        if key.endswith("_extra_state") or not isinstance(value, Tensor)
    }


class OptimizerStateHandler(_StateDictHandler):
    def __init__(self, optimizer: Optimizer) -> None:
        if getattr(optimizer, "_is_sharded", False):
            raise ValueError(
                "a TorchState cannot hold a sharded optimizer, since a lost rank takes its shard "
                "with it; use DistributedOptimizer"
            )
        super().__init__(optimizer)

    def restore(self) -> None:
        # Loading adopts the tensors that it is given, so it gets its own back, refilled.
        load_exactly(self.value, copy_of(self._saved, self.value.state_dict()))

    def sync(self) -> None:
        broadcast_optimizer_state(self.value, self.root_rank)


class SamplerStateHandler(_StateDictHandler):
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
    """Pairs of a type and its handler's class. The first that fits a value counts."""
    return _registry


def set_handler_registry(registry: Iterable[tuple[type, type[StateHandler]]]) -> None:
    global _registry
    _registry = list(registry)


def _handler_for(value: Any) -> StateHandler | None:
    for kind, handler in _registry:
        if isinstance(value, kind):
            return handler(value)
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return _StateDictHandler(value) if all(map(callable, methods)) else None


class TorchState(ObjectState):
    """Each argument becomes an attribute.

    Models, optimizers, samplers and whatever else has a `state_dict` keep their identity, and get
    their state back in place. Other values are copied.
    """

    def __init__(
        self, model: nn.Module | None = None, optimizer: Optimizer | None = None, **kwargs: Any
    ) -> None:
        self._handlers: dict[str, StateHandler] = {}
        super().__init__()
        for name, value in {"model": model, "optimizer": optimizer, **kwargs}.items():
            self._saved_state[name] = None
            self._declare(name, value)
        super().save()

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        if name in own.get("_handlers", ()):
            self._handlers[name].set_value(value)
        elif name in own.get("_saved_state", ()) and (handler := _handler_for(value)) is not None:
            self._handlers[name] = handler
            del self._saved_state[name]
        object.__setattr__(self, name, value)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        for name in sorted(self._handlers):
            self._handlers[name].root_rank = self._source or 0
            self._handlers[name].sync()
        super().sync()

    def reset(self) -> None:
        for handler in self._handlers.values():
            handler.reset()

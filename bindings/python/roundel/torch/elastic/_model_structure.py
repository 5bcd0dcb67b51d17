"""What a model's `state_dict` leaves out: its modules, their shapes, and what is frozen.

Training may change those between commits. A surviving rank restores its own objects. A new worker
has only the model that the program starts with, and builds the rest from a description.
"""

import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from roundel import _core
from roundel.elastic._serialize import Shared, loads, try_dumps

_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)
# Pruning, weight_norm and the like change a module's hooks along with its tensors.
_CONTAINERS = (
    *("_modules", "_parameters", "_buffers"),
    *("_non_persistent_buffers_set", "_forward_pre_hooks"),
    *("_state_dict_hooks", "_load_state_dict_pre_hooks"),
)


class _TensorMeta(NamedTuple):
    tensor: Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_parameter: bool
    requires_grad: bool


class _ModuleSnapshot:
    """One module's attributes, children and tensor metadata at one moment."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.kind = module, type(module)
        self.attributes = vars(module).copy()
        containers = ((name, self.attributes.get(name)) for name in _CONTAINERS)
        self.contents = {name: c.copy() for name, c in containers if isinstance(c, dict | set)}
        self.children = _children_of(module)
        self.metas = dict(_metas_in(module))

    def signature(self) -> Any:
        """Buffers are not compared by identity, since a module may replace them in every step."""
        tensors = [
            (name, id(meta.tensor) if meta.is_parameter else None, meta.shape, meta.dtype)
            for name, meta in self.metas.items()
        ]
        return self.kind, [(name, id(child)) for name, child in self.children.items()], tensors

    def restore(self) -> None:
        if _ModuleSnapshot(self.module).signature() != self.signature():
            object.__setattr__(self.module, "__class__", self.kind)
            vars(self.module).clear()
            vars(self.module).update(self.attributes)
            for name, content in self.contents.items():
                self.attributes[name].clear()  # In place, since hook handles refer to it.
                self.attributes[name].update(content)
            for meta in self.metas.values():
                _reshape(meta.tensor, meta.shape, meta.dtype)
        for meta in self.metas.values():
            if meta.is_parameter:
                _set_trainable(meta.tensor, meta.requires_grad)


def _children_of(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module._modules.items() if child is not None}


def _metas_in(module: nn.Module) -> Iterator[tuple[str, _TensorMeta]]:
    """Skips non-persistent buffers, which are caches and may differ between ranks."""
    caches = getattr(module, "_non_persistent_buffers_set", ())
    for is_parameter, tensors in (True, module._parameters), (False, module._buffers):
        for name, each in tensors.items():
            if each is not None and name not in caches and not isinstance(each, _LAZY):
                shape = tuple(each.shape)
                yield name, _TensorMeta(each, shape, each.dtype, is_parameter, each.requires_grad)


def _reshape(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if (tuple(tensor.shape), tensor.dtype) != (shape, dtype):
        tensor.grad = None
        tensor.data = tensor.new_empty(shape, dtype=dtype)


def _set_trainable(parameter: Tensor, is_trainable: bool) -> None:
    if parameter.requires_grad != is_trainable:
        parameter.grad = None
        parameter.requires_grad_(is_trainable)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    return value is None or isinstance(value, int | float | str)


class ModelStructure:
    """A model's structure at one moment. Every commit makes one, so descriptions are lazy."""

    def __init__(self, model: nn.Module) -> None:
        modules = model.named_modules(remove_duplicate=False)
        self._snapshots = {path: _ModuleSnapshot(module) for path, module in modules}

    def restore(self) -> None:
        """The tensors are left for `load_state_dict` to fill."""
        for snapshot in self._snapshots.values():
            snapshot.restore()

    def parts(self) -> dict[str, Any]:
        """The modules, parameters and buffers, by their paths."""
        modules = {path: snapshot.module for path, snapshot in self._snapshots.items()}
        return modules | {path: meta.tensor for path, meta in self._metas()}

    def _metas(self) -> Iterator[tuple[str, _TensorMeta]]:
        for path, snapshot in self._snapshots.items():
            yield from ((_join(path, name), meta) for name, meta in snapshot.metas.items())

    @functools.cached_property
    def description(self) -> dict[str, Any]:
        """The structure as plain values that another process can compare.

        A module or tensor that is shared between paths is identified by its first path.
        """
        first = {id(part): path for path, part in reversed(self.parts().items())}
        modules = {
            path: {
                "class": snapshot.kind.__qualname__,
                "first": first[id(snapshot.module)],
                "children": list(snapshot.children),
                "tensors": {
                    name: (meta.is_parameter, meta.shape, meta.dtype, first[id(meta.tensor)])
                    for name, meta in snapshot.metas.items()
                },
            }
            for path, snapshot in self._snapshots.items()
        }
        settings = {
            (path, name): value
            for path, snapshot in self._snapshots.items()
            for name, value in snapshot.attributes.items()
            if _is_setting(value) and name != "training"
        }
        trainable = {path: meta.requires_grad for path, meta in self._metas() if meta.is_parameter}
        return {"modules": modules, "settings": settings, "trainable": trainable}

    def changes_since(self, origin: dict[str, Any]) -> dict[str, Any]:
        """Return what `apply_changes` needs to turn a model described by `origin` into this one."""
        now, parts = self.description, self.parts()
        definitions = {
            path: self._define(path, parts)
            for path, entry in now["modules"].items()
            if not _is_compatible(entry, origin["modules"].get(path))
        }
        old_settings = origin["settings"]
        is_unchanged = all(now[key] == origin[key] for key in ("modules", "trainable"))
        return {
            "origin": origin["modules"],
            "modules": now["modules"],
            "definitions": definitions,
            "settings": {k: v for k, v in now["settings"].items() if old_settings.get(k, v) != v},
            "trainable": {} if is_unchanged else now["trainable"],
        }

    def _define(self, path: str, parts: Shared) -> dict[str, bytes | None]:
        """Pickle each attribute separately, since `__setstate__` may recreate those that fail."""
        snapshot = self._snapshots[path]
        attributes = snapshot.attributes | snapshot.contents | {"__class__": snapshot.kind}
        return {name: try_dumps(value, parts) for name, value in attributes.items()}


def _is_compatible(entry: dict[str, Any], other: dict[str, Any] | None) -> bool:
    """Whether one module can become the other by changing only shapes, children and settings."""
    if other is None or entry["class"] != other["class"]:
        return False
    return set(entry["tensors"]) == set(other["tensors"])


def apply_changes(model: nn.Module, origin: dict[str, Any], changes: dict[str, Any]) -> None:
    own = ModelStructure(model)
    if own.description["modules"] != changes["modules"]:
        if changes["modules"] == changes["origin"] != origin["modules"]:
            return  # Loading will name the tensor that differs, if one does.
        if changes["origin"] != origin["modules"]:
            paths = {**origin["modules"], **changes["origin"]}
            path = next(p for p in paths if origin["modules"].get(p) != changes["origin"].get(p))
            raise _core.RoundelInternalError(
                f"this program's model is unlike the one that the job began with, at {path!r}"
            )
        _rebuild(own, changes)
    parts = ModelStructure(model).parts()
    for (path, name), value in changes["settings"].items():
        # Keep a setting that this rank has changed too. It may be local, such as a sample count.
        if vars(parts[path]).get(name) == origin["settings"].get((path, name)):
            vars(parts[path])[name] = value
    for path, is_trainable in changes["trainable"].items():
        _set_trainable(parts[path], is_trainable)


def _rebuild(own: ModelStructure, changes: dict[str, Any]) -> None:
    """Parts refer to each other in any order, so all are created before any is filled."""
    parts, blank = _make_modules(own, changes)
    _make_tensors(own, changes["modules"], parts)
    for path in blank:
        definition = changes["definitions"][path].items()
        attributes = {name: loads(data, parts) for name, data in definition if data is not None}
        if "__class__" not in attributes:
            raise _core.RoundelInternalError(f"the class of the module {path!r} cannot be pickled")
        object.__setattr__(parts[path], "__class__", attributes.pop("__class__"))
        parts[path].__setstate__(attributes)
    for path, entry in changes["modules"].items():
        module = parts[path]
        children = {name: parts[_join(path, name)] for name in entry["children"]}
        if list(children.items()) != list(_children_of(module).items()):
            module._modules.clear()
            module._modules.update(children)
        for name, (is_parameter, *_) in entry["tensors"].items():
            tensors = module._parameters if is_parameter else module._buffers
            tensors[name] = parts[_join(path, name)]


def _make_modules(own: ModelStructure, changes: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the modules by path, and the paths of those that still have to be filled."""
    old_parts, old_entries = own.parts(), own.description["modules"]
    modules: dict[str, Any] = {}
    blank = []
    for path, entry in changes["modules"].items():
        if entry["first"] != path:
            modules[path] = modules[entry["first"]]
        elif _is_compatible(entry, old_entries.get(path)):
            was_shared = old_entries[path]["first"] != path
            modules[path] = copy.deepcopy(old_parts[path]) if was_shared else old_parts[path]
        elif path in changes["definitions"]:
            modules[path] = object.__new__(nn.Module) if path else old_parts[path]
            blank.append(path)
        else:
            raise _core.RoundelInternalError(f"the module {path!r} cannot be rebuilt on this rank")
    return modules, blank


def _make_tensors(own: ModelStructure, entries: dict[str, Any], parts: dict[str, Any]) -> None:
    """Reuse a tensor that is still at the same path, since the program may refer to it."""
    old_parts, old_entries = own.parts(), own.description["modules"]
    devices = (part.device for part in old_parts.values() if isinstance(part, Tensor))
    device = next(devices, torch.device("cpu"))
    for path, entry in entries.items():
        old_metas = old_entries.get(path, {}).get("tensors", {})
        for name, (is_parameter, shape, dtype, first) in entry["tensors"].items():
            if first not in parts:
                if name in old_metas and old_metas[name][::3] == (is_parameter, first):
                    parts[first] = old_parts[first]
                else:
                    new = torch.empty(0, dtype=dtype, device=device)
                    can_train = new.is_floating_point() or new.is_complex()
                    parts[first] = nn.Parameter(new, can_train) if is_parameter else new
                _reshape(parts[first], shape, dtype)
            parts[_join(path, name)] = parts[first]

"""Checks that the ranks which exchange batch statistics are all running the same layer.

A layer has no local name that is the same on all ranks: one rank may have built more models,
wrapped its model, or replaced it with a copy. So the ranks give a layer a random id when they first
run it together, and send that id with its statistics. If the ids differ, or a rank has none, they
compare the layers' paths in their models.
"""

import gc
import itertools
import secrets
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from roundel import _core
from roundel._codes import ALLGATHER
from roundel._collectives.objects import allgather_object
from roundel._process_sets import ProcessSet
from roundel.torch._collectives.tensors import collectives
from roundel.torch._uncompiled import uncompiled

# Ids are sent as row counts, so a rank that has joined has the id 0.
_JOINED, _NO_ID = 0, 1
_ID_LIMIT = 2**40
_OUTSIDE = frozenset({""})
_serials = itertools.count(1)


class _Serial(int):
    """The order in which this process created its layers. It is 0 for an unpickled layer."""

    def __deepcopy__(self, _memo: Any) -> "_Serial":
        return _Serial(next(_serials))

    def __reduce__(self) -> tuple[Any, ...]:
        return int, ()


@uncompiled
class CheckedLayer(nn.Module):
    """A layer that gathers only from the same layer on the other ranks."""

    _serial: int = 0

    def _assign_serial(self) -> None:
        """A subclass calls this from its constructor."""
        self._serial = _Serial(next(_serials))

    def _gather(self, own: Tensor, process_set: ProcessSet) -> Tensor:
        """Allgather the statistics. All members raise if they are running different layers."""
        info = _infos.get(self)
        # The id is sent as a number of empty rows, which the host learns without a GPU
        # synchronization.
        tensors = own, own.new_empty(_NO_ID if info is None else info.id, 0)
        (gathered, _), (_, ids) = collectives.by_rows(
            ALLGATHER, tensors, True, "sync_batch_norm", process_set, with_splits=True
        )
        if _NO_ID in ids or len(set(ids) - {_JOINED}) > 1:
            _agree_on_id(self, process_set)
        return cast(Tensor, gathered)

    def _agreed_name(self) -> str:
        """Return a name that is unique to this layer and equal on all members.

        Call `_gather` first.
        """
        return _infos[self].name


@dataclass
class _LayerInfo:
    serial: int
    width: int
    # The layer's paths in the root modules that contain it, or `_OUTSIDE` if there is none.
    paths: frozenset[str] = frozenset()
    # The paths of all layers in each of those modules.
    models: tuple[frozenset[str], ...] = ()
    id: int = _NO_ID
    name: str = ""


class _LayerIdentity(NamedTuple):
    """What a rank tells the others about its layer."""

    paths: frozenset[str]
    # The paths of the other layers in its models. Sent only if the ranks seem to disagree.
    others: frozenset[str]
    # Among the layers with the same paths: this one's position in order of creation, and their
    # count.
    order: tuple[int, int] | None
    is_new: bool
    proposed_id: int

    def __str__(self) -> str:
        path = min(self.paths)
        text = f"the layer {path!r}" if path else "a layer outside any module"
        if self.order is None or self.order[1] == 1:
            return text
        return f"{text} (number {self.order[0]} of {self.order[1]} alike, in order of creation)"


# Kept outside the layers, so that a copy of a layer starts without an id.
_infos: "weakref.WeakKeyDictionary[nn.Module, _LayerInfo]" = weakref.WeakKeyDictionary()


def _agree_on_id(layer: nn.Module, process_set: ProcessSet) -> None:
    if layer not in _infos:
        _find_layers(layer)
    identities = _gather_identities(layer, process_set, with_others=False)
    if len({(each.paths, each.order) for each in identities.values()}) > 1:
        _find_layers(layer)  # The model may have changed since the last search.
        identities = _gather_identities(layer, process_set, with_others=True)
        _refuse_different_layers(identities)
    info, first = _infos[layer], identities[min(identities)]
    info.id = first.proposed_id
    info.name = ".".join(filter(None, ["sync_batch_norm", min(first.paths), f"{info.id:x}"]))


def _find_layers(wanted: Any) -> None:
    """Record the paths of all layers.

    This searches the heap, as modules do not know their parents.
    """
    # Not `isinstance`, which a weak proxy would forward to an object that may be gone.
    found = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    # Another thread may be halfway through constructing a module.
    modules = [module for module in found if "_modules" in vars(module)]
    children = {id(child) for module in modules for child in _children(module).values()}
    occurrences: dict[Any, list[tuple[str, frozenset[str]]]] = {wanted: []}
    for root in (module for module in modules if id(module) not in children):
        layers = dict(_layers_in(root, (), ()))
        model = frozenset(layers)
        for path, layer in layers.items():
            occurrences.setdefault(layer, []).append((path, model))
    for layer, own in occurrences.items():
        info = _infos.setdefault(layer, _LayerInfo(layer._serial, layer.num_features))
        # `gc.freeze` hides modules from the search.
        info.paths = frozenset(path for path, _ in own) or _OUTSIDE
        info.models = tuple(model for _, model in own)


def _children(module: nn.Module) -> dict[str, nn.Module]:
    named = dict(vars(module).get("_modules", {}).items())
    return {name: child for name, child in named.items() if isinstance(child, nn.Module)}


def _layers_in(
    module: nn.Module, path: tuple[str, ...], ancestors: tuple[int, ...]
) -> Iterator[tuple[str, nn.Module]]:
    """`named_modules` would give a shared layer only one path, or loop forever on a cycle."""
    if isinstance(module, CheckedLayer) and "num_features" in vars(module):
        yield ".".join(path), module
    if id(module) not in ancestors:
        for name, child in _children(module).items():
            yield from _layers_in(child, (*path, name), (*ancestors, id(module)))


def _gather_identities(
    layer: nn.Module, process_set: ProcessSet, with_others: bool
) -> dict[int, _LayerIdentity]:
    """Return the members' identities by rank, without the ranks that have joined."""
    info = _infos[layer]
    others = frozenset().union(*info.models if with_others else ()) - info.paths
    # Not from `random`, since that would advance the program's generator.
    proposed_id = _NO_ID + 1 + secrets.randbelow(_ID_LIMIT)
    own = _LayerIdentity(info.paths, others, _order_of(info), info.id == _NO_ID, proposed_id)
    answers = allgather_object(own, "sync_batch_norm.layer", process_set)
    ranks = process_set.ranks or []
    return {rank: each for rank, each in zip(ranks, answers, strict=True) if each is not None}


def _order_of(info: _LayerInfo) -> tuple[int, int] | None:
    # Ignore layers that have never run, since they may belong to a copy that only this rank has.
    serials = [
        other.serial
        for other in list(_infos.values())
        if (other.paths, other.width) == (info.paths, info.width)
        and (other is info or other.id != _NO_ID or info.paths == _OUTSIDE)
    ]
    return (sorted(serials).index(info.serial) + 1, len(serials)) if all(serials) else None


def _refuse_different_layers(identities: dict[int, _LayerIdentity]) -> None:
    lowest_ranks: dict[_LayerIdentity, int] = {}
    for rank, each in identities.items():
        lowest_ranks.setdefault(each._replace(proposed_id=0), rank)
    for left, right in itertools.combinations(lowest_ranks.values(), 2):
        if _are_different(identities[left], identities[right]):
            raise _core.RoundelInternalError(
                f"ranks disagree on sync_batch_norm: rank {left} runs {identities[left]}, but rank "
                f"{right} runs {identities[right]}; every member of the process set must run the "
                "same SyncBatchNorm layers in the same order"
            )


def _are_different(left: _LayerIdentity, right: _LayerIdentity) -> bool:
    """True only on clear evidence, since paths also differ if one rank has wrapped its model."""
    if left.paths.isdisjoint(right.paths):
        return bool(left.paths & right.others and right.paths & left.others)
    if left.order is None or right.order is None:
        return False
    if left.is_new != right.is_new and left.paths != _OUTSIDE:
        return False  # One rank has replaced a model with a copy, which changes its order.
    return left.order[1] == right.order[1] and left.order[0] != right.order[0]

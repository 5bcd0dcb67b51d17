"""Pickles parts of a state for another process that runs the same program."""

import contextlib
import io
import operator
import pickle
from collections.abc import Collection, Mapping
from typing import Any

from roundel import _core
from roundel._objects import broadcast_pickle
from roundel._pickling import Pickler
from roundel.elastic._copies import copy_of

# Objects that both processes have, by a key that both know.
Shared = Mapping[Any, Any]


class _OwnGpuPickler(Pickler):
    def reducer_override(self, item: Any) -> Any:
        # A tensor would otherwise be loaded onto the sender's GPU, which is another rank's there.
        if (type(item).__module__, type(item).__name__) == ("torch", "Tensor") and item.is_cuda:
            return operator.methodcaller("cuda"), (item.detach().cpu(),)
        return super().reducer_override(item)


class StatePickler(_OwnGpuPickler):
    def definition_of(self, script_class: type) -> None:
        """The program has it. A definition would include all the globals that its methods use."""


def broadcast_state(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    """As `broadcast_object`, but each rank gets CUDA tensors on its own GPU."""
    data = broadcast_pickle(lambda file: _OwnGpuPickler(file).dump(obj), root_rank, name)
    return obj if _core.rank() == root_rank else pickle.loads(data)


def try_dumps(value: Any, shared: Shared) -> bytes | None:
    """None if it cannot be pickled. What it refers to in `shared` travels as a key."""
    keys = {id(item): key for key, item in shared.items()}
    pickler = type("Pickler", (StatePickler,), {"persistent_id": lambda _, x: keys.get(id(x))})
    with contextlib.suppress(Exception):
        pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()
    return None


def loads(data: bytes, shared: Shared) -> Any:
    unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": shared.__getitem__})
    return unpickler(io.BytesIO(data)).load()


def dump_attributes(owner: object, skipped: Collection[str]) -> dict[str, bytes]:
    """For a program's own State or handler, whose `save` keeps its copy in unknown attributes."""
    copies = {
        name: try_dumps(value, {})
        for name, value in list(vars(owner).items())
        # Those are the live objects, which `restore` is to fill.
        if name not in skipped and not callable(value) and not hasattr(value, "state_dict")
    }
    return {name: data for name, data in copies.items() if data is not None}


def load_attributes(owner: object, attributes: Mapping[str, bytes]) -> None:
    """Arrays are overwritten in place, since the program may hold them too."""
    for name, data in attributes.items():
        vars(owner)[name] = copy_of(pickle.loads(data), vars(owner).get(name))

"""Pickles parts of a state for another process that runs the same program."""

import contextlib
import io
import operator
import pickle
from collections.abc import Collection, Mapping
from typing import Any

from roundel import _core
from roundel._collectives.objects import broadcast_pickle
from roundel._pickling import Pickler
from roundel.elastic._copies import copy_of

# Objects that both processes have, by a key that both know. A pickle holds only their keys.
Shared = Mapping[Any, Any]
# An object with a `state_dict` is stored as a dict with this one key.
_STATE_DICT = "roundel.state_dict"


class _OwnGpuPickler(Pickler):
    def reducer_override(self, item: Any) -> Any:
        # By default the tensor would be loaded onto the sender's GPU, which is another rank's.
        if (type(item).__module__, type(item).__name__) == ("torch", "Tensor") and item.is_cuda:
            return operator.methodcaller("cuda"), (item.detach().cpu(),)
        return super().reducer_override(item)


class StatePickler(_OwnGpuPickler):
    def definition_of(self, script_class: type) -> None:
        """Omit it.

        The receiver has the class, and a definition would include the globals it uses.
        """


def broadcast_state(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    """Like `broadcast_object`, but each rank gets CUDA tensors on its own GPU."""
    data = broadcast_pickle(lambda file: _OwnGpuPickler(file).dump(obj), root_rank, name)
    return obj if _core.rank() == root_rank else pickle.loads(data)


def try_dumps(value: Any, shared: Shared) -> bytes | None:
    """Pickle a value, with keys in place of the objects in `shared`. Return None on failure."""
    keys = {id(item): key for key, item in shared.items()}
    pickler = type("Pickler", (StatePickler,), {"persistent_id": lambda _, x: keys.get(id(x))})
    with contextlib.suppress(Exception):
        pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()
    return None


def loads(data: bytes, shared: Shared) -> Any:
    unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": shared.__getitem__})
    return unpickler(io.BytesIO(data)).load()


def dump_attributes(
    owner: object, skipped: Collection[str], copies: Collection[str] = ()
) -> dict[str, bytes]:
    """Pickle the attributes of a user's State or handler, whose `save` may use any of them.

    An attribute that cannot be pickled, such as a logger, is left out. That is an error only for
    the `copies`, which `save` is known to assign.
    """
    dumped = {}
    for name, value in list(vars(owner).items()):
        # This may be the live module or a saved copy. If it is live, `restore` overwrites it.
        has_state = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
        if name in skipped or (callable(value) and not has_state and name not in copies):
            continue
        if (data := try_dumps(_state_of(value) if has_state else value, {})) is not None:
            dumped[name] = data
        elif name in copies:
            raise ValueError(f"{type(owner).__name__}.save() sets {name}, which cannot be pickled")
    return dumped


def load_attributes(owner: object, attributes: Mapping[str, bytes]) -> None:
    """Arrays and modules are overwritten in place, since the program may hold them too."""
    for name, data in attributes.items():
        value = pickle.loads(data)
        if isinstance(value, dict) and list(value) == [_STATE_DICT]:
            vars(owner)[name].load_state_dict(value[_STATE_DICT])
        else:
            vars(owner)[name] = copy_of(value, vars(owner).get(name))


def _state_of(holder: Any) -> dict[str, Any]:
    return {_STATE_DICT: holder.state_dict()}

"""A call's way from the driver, through a rank's actor, to the rank's own process."""

import io
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle

# In a rank's process: the object that `RayExecutor.start` has built.
_executable: object = None


@dataclass(frozen=True)
class PickledCall:
    """The actor never loads the function, whose imports may take seconds and much memory."""

    data: bytes
    # The ObjectRefs and actor handles in the call. Outside the pickle, Ray can count them.
    references: list[Any]

    def for_rank(self) -> bytes:
        """Ray keeps the references alive for as long as the process that calls this."""
        references = cloudpickle.dumps(self.references) if self.references else None
        return pickle.dumps((self.data, references))


@dataclass(frozen=True)
class PickledResult:
    """It turns into the result when `ray.get` loads it."""

    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


def pickle_call(
    function: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> PickledCall:
    kinds: tuple[type, ...] = ray.ObjectRef, ray.actor.ActorHandle
    # Importing it needs grpcio, which Ray installs only for Ray Client.
    if client := sys.modules.get("ray.util.client.common"):
        kinds += (client.ClientActorHandle,)
    references: list[Any] = []

    class Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> int | None:
            if not isinstance(value, kinds):
                return None
            references.append(value)
            return len(references) - 1

    Pickler(file := io.BytesIO()).dump((function, args, kwargs or {}))
    return PickledCall(file.getvalue(), references)


def run_call(for_rank: bytes) -> Any:
    data, pickled_references = pickle.loads(for_rank)
    # Connecting takes a second, so other ranks leave it to their first call of a Ray function.
    if pickled_references and not ray.is_initialized():
        ray.init()
    references = pickle.loads(pickled_references) if pickled_references else []

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return references[index]

    function, args, kwargs = Unpickler(io.BytesIO(data)).load()
    return function(*args, **kwargs)


def build_executable(
    cls: Callable[..., Any] | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    global _executable
    _executable = cls(*args, **kwargs) if cls else None


def call_with_executable(function: Callable[[Any], Any]) -> Any:
    return function(_executable)

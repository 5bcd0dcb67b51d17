"""cloudpickle, except that the receiver reuses its own class if it has the same one.

cloudpickle sends a script's classes by value, so the receiver would get a second class of the same
name, whose instances never equal those of its own class. Commit files refer to the two `find_`
functions, so they must stay importable from this module.
"""

import dataclasses
import enum
import functools
import pickle
import sys
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, type):
            name = item.__qualname__
            if item.__module__ == "__main__" and _look_up_in_main(name) is item:
                return find_script_class, (name, self.definition_of(item))
            # A class defined inside a function cannot be looked up by name. A pure data class can
            # be recognized by its fields. Any other may depend on the arguments of the call that
            # defined it, so it is sent by value.
            if "<locals>" in name and _fields_of(item):
                where = item.__bases__[0], _key_of(item)
                if _only_subclass(*where) is item:
                    return find_local_class, (*where, cloudpickle.dumps(item))
        return super().reducer_override(item)

    def definition_of(self, script_class: type) -> bytes | None:
        """Pickle the class for a receiver that lacks it, or return None if that is impossible."""
        try:
            return bytes(cloudpickle.dumps(script_class))
        except Exception:
            return None


def find_script_class(name: str, definition: bytes | None) -> Any:
    if isinstance(own := _look_up_in_main(name), type):
        return own
    if definition is None:
        raise pickle.UnpicklingError(f"this program does not define the class {name}")
    return pickle.loads(definition)


def find_local_class(base: type, key: tuple[str, list[str]], definition: bytes) -> Any:
    return _only_subclass(base, key) or pickle.loads(definition)


def _look_up_in_main(name: str) -> Any:
    script: Any = sys.modules["__main__"]
    return functools.reduce(lambda scope, part: getattr(scope, part, None), name.split("."), script)


def _only_subclass(base: type, key: tuple[str, list[str]]) -> type | None:
    subclasses: list[type] = type.__subclasses__(base)
    named = (each for each in subclasses if each.__qualname__ == key[0])
    found = [each for each in named if _key_of(each) == key]
    return found[0] if len(found) == 1 else None


def _key_of(kind: type) -> tuple[str, list[str]]:
    return kind.__qualname__, _fields_of(kind)


def _fields_of(kind: type) -> list[str]:
    if issubclass(kind, enum.Enum):
        return [repr(member) for member in kind]
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ())) if issubclass(kind, tuple) else []

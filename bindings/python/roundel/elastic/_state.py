"""What a job must not lose, and how it is committed."""

import dataclasses
import enum
import numbers
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from roundel import _core
from roundel._codes import ALLREDUCE, Sum
from roundel._collectives.objects import allgather_object
from roundel.elastic import _nan_check
from roundel.elastic._copies import copy_of, is_array
from roundel.elastic._recovery import CommitId
from roundel.elastic._serialize import broadcast_state, dump_attributes, load_attributes

# The values of HostChange. They are bits, and both together mean a mixed change.
_REMOVED, _ADDED = 1, 2

# Guards every state's marks and saved copy, which another thread writes out when the job gives up.
commit_lock = threading.RLock()
# A framework's way to tell why a step was not finite, and whether its weights hold NaNs. That also
# protects a state whose arrays cannot be inspected, since the program's own `save` copies them.
find_non_finite_step: list[Callable[[], tuple[str, bool] | None]] = []


class HostsUpdatedInterrupt(RuntimeError):
    """The hosts of an elastic job have changed. `skip_sync` says that none was added."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class State:
    """A subclass supplies `save`, `restore` and `sync`, and may supply `reset`."""

    def __init__(
        self,
        bcast_object: Callable[..., Any] = broadcast_state,
        get_rank: Callable[[], int] = _core.rank,
    ) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], Any]] = []
        self._known_change = 0
        self._saved_id = self._prepared_id = CommitId()
        # The rank whose state spreads, while `run` is calling `sync`.
        self._source: int | None = None
        self._is_running = False
        # The attributes that `save` has been seen to assign.
        self._copies: set[str] = set()
        # Set by `run` in an elastic job: gives the last commit to the ranks that are in `join`.
        self._send_to_joined: Callable[[], None] | None = None
        # The pickled commit that this rank got that way. It is newer than the saved copy.
        self._received: bytes | None = None
        # Why no more commits can be made, once the last has been written to a file.
        self._closing_reason: str | None = None

    def save(self) -> None:
        """Copy the state, without communicating."""
        raise NotImplementedError

    def restore(self) -> None:
        """Go back to that copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Give every rank the state of rank 0."""
        raise NotImplementedError

    def reset(self) -> None:
        """Adapt to a new rank and size."""

    def commit(self) -> None:
        """Make this the state to go back to after a loss, and let waiting hosts in or out.

        Every rank calls it, between two steps. Once it has returned on any rank, it is not undone.
        If a NaN has got into any rank's state, all raise `NonFiniteError` and keep the last commit.
        """
        problem = self._find_non_finite()
        with commit_lock:
            if self._closing_reason is not None:
                raise SystemExit(self._closing_reason)
            if problem is None:
                serial, commits = self._saved_id
                self._prepared_id = CommitId(serial + 1, commits + 1)
        # A rank that has joined adds zeros. It shares a round of negotiation with the next call.
        counts = np.array([1, problem is not None], np.int32)
        handle = _core.submit(ALLREDUCE, counts, counts, None, False, "elastic.commit", 0, Sum)
        interrupt = None
        try:
            self.check_host_updates()
        except HostsUpdatedInterrupt as raised:
            interrupt = raised
        _core.synchronize(handle)
        present, refusals = counts
        if refusals:
            with commit_lock:
                self._prepared_id = self._saved_id
            raise _nan_check.refused_commit_error(allgather_object(problem, "elastic.refusal"))
        self._finish_commit()
        if present < _core.size() and self._send_to_joined is not None:
            self._send_to_joined()
        if interrupt is not None:
            raise interrupt

    def _finish_commit(self) -> None:
        with commit_lock:
            if self._saved_id != self._prepared_id:
                before = vars(self).copy()
                self.save()
                self._copies |= {k for k, v in vars(self).items() if before.get(k, self) is not v}
                self._saved_id, self._received = self._prepared_id, None

    def _find_non_finite(self) -> _nan_check.NonFiniteReport | None:
        name = _nan_check.first_non_finite(self._arrays())
        cause, has_nan = next(filter(None, (find() for find in find_non_finite_step)), ("", False))
        if name is None and not has_nan:
            return None
        return _nan_check.NonFiniteReport(_core.rank(), name or "a weight", cause)

    def _arrays(self) -> Iterator[_nan_check.StateArray]:
        yield from ()

    def _export(self) -> dict[str, Any]:
        """The saved copy, for a file or for another rank. See docs/reference/formats.md."""
        if not self._has_own_save():
            return {}
        built_in = {*vars(self._built_in_class()()), *self._names()}
        attributes = dump_attributes(self, built_in, self._copies)
        if not attributes and self._built_in_class() is State:
            raise ValueError(f"{type(self).__name__}.save() keeps its copy in no attribute")
        return {"attributes": attributes}

    def _import(self, exported: dict[str, Any]) -> None:
        """Make that the live state and the saved copy."""
        if self._has_own_save():
            self.save()  # Makes the objects that are to be filled.
            load_attributes(self, exported["attributes"])
            self.restore()
        self.save()

    def _take_received(self) -> None:
        with commit_lock:
            if (data := self._received) is not None:
                self._received = None
                self._import(pickle.loads(data))

    def _built_in_class(self) -> "type[State]":
        return next(c for c in type(self).__mro__ if c.__module__.startswith("roundel."))

    def _has_own_save(self) -> bool:
        return type(self).save is not self._built_in_class().save

    def _names(self) -> Iterable[str]:
        """The attributes that a built-in `save` copies."""
        return ()

    def _track_new_attributes(self) -> None:
        """Those that the program has assigned since the next method was called become state."""

    def _ignore_new_attributes(self) -> None:
        """What set-up code and reset callbacks have assigned is this worker's own."""

    def check_host_updates(self) -> None:
        """Raise `HostsUpdatedInterrupt` on all ranks if ranks are to come or go. All call it."""
        known, self._known_change = self._known_change, 0
        if change := _core.check_hosts(known):
            raise HostsUpdatedInterrupt(skip_sync=change == _REMOVED)

    def on_hosts_updated(self, timestamp: float, update_res: int) -> None:
        """Have the next check regroup all ranks, for hosts removed (1), added (2) or both (3)."""
        self._known_change |= int(update_res) & (_REMOVED | _ADDED)

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], Any]]) -> None:
        """They run on the survivors in each new generation, and so must not use collectives."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()


class ObjectState(State):
    """Each keyword becomes an attribute, whose value may be anything that can be pickled.

    An attribute that the training function adds is part of the state too, if it holds plain data.
    """

    def __init__(
        self,
        bcast_object: Callable[..., Any] = broadcast_state,
        get_rank: Callable[[], int] = _core.rank,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._declared: list[str] = []
        self._added: list[str] = []
        # The other attributes, as the training function found them.
        self._ignored: dict[str, Any] = {}
        self._saved_state: dict[str, Any] = {}
        for name, value in kwargs.items():
            self._declare(name, value)
        self._saved_state = copy_of(kwargs)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def _declare(self, name: str, value: Any) -> None:
        if name in vars(self) or callable(getattr(type(self), name, None)):
            raise ValueError(f"{type(self).__name__} needs the name {name!r} itself; use another")
        self._declared.append(name)
        setattr(self, name, value)

    def _names(self) -> list[str]:
        return [name for name in (*self._declared, *self._added) if hasattr(self, name)]

    def _undeclared(self) -> dict[str, Any]:
        public = ((name, value) for name, value in vars(self).items() if name[0] != "_")
        return {name: value for name, value in public if name not in self._declared}

    def _can_hold(self, value: Any) -> bool:
        return _is_data(value, set())

    def _track_new_attributes(self) -> None:
        if not self._has_own_save():  # Otherwise they are probably that method's copies.
            self._added = [
                name
                for name, value in self._undeclared().items()
                if name in self._added or self._ignored.get(name, self) is not value
                if self._can_hold(value)
            ]

    def _ignore_new_attributes(self) -> None:
        self._ignored = {k: v for k, v in self._undeclared().items() if k not in self._added}

    def _keep_only(self, names: Iterable[str]) -> None:
        """Take back the attributes that another version of the state did not have."""
        kept = list(names)
        self._track_new_attributes()
        for name in set(self._names()).difference(kept):
            delattr(self, name)
            if name in self._ignored:
                setattr(self, name, self._ignored[name])
        self._added = [name for name in kept if name not in self._declared]

    def _object_names(self) -> list[str]:
        """The attributes that are not copied as values."""
        return []

    def _values(self) -> dict[str, Any]:
        objects = self._object_names()
        return {name: getattr(self, name) for name in self._names() if name not in objects}

    def _assign(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)
        self._keep_only([*values, *self._object_names()])

    def _arrays(self) -> Iterator[_nan_check.StateArray]:
        for name, value in self._values().items():
            yield from _nan_check.arrays_in(f"state.{name}", value, self._saved_state.get(name))

    def _export(self) -> dict[str, Any]:
        return super()._export() | {"declared": self._declared, "values": self._saved_state}

    def _import(self, exported: dict[str, Any]) -> None:
        self._check_declared(exported)
        self._assign(exported["values"])
        self._built_in_class().save(self)
        if self._has_own_save():
            super()._import(exported)

    def _check_declared(self, exported: dict[str, Any]) -> None:
        theirs, own = sorted(exported.get("declared", ())), sorted(self._declared)
        if theirs != own:
            raise ValueError(f"its state has {theirs}, but this program's has {own}")

    def save(self) -> None:
        with commit_lock:
            self._track_new_attributes()
            self._saved_state = copy_of(self._values(), self._saved_state)
            self._received = None

    def restore(self) -> None:
        self._assign(copy_of(self._saved_state))
        self._take_received()

    def sync(self) -> None:
        options = {"root_rank": self._source} if self._source else {}
        self._track_new_attributes()
        self._assign(self._bcast_object(self._values(), **options))
        if self._source is None:  # `run` saves only once all ranks have it.
            self.save()


def _is_data(value: Any, seen: set[int]) -> bool:
    """Unlike a file, a logger or a data loader, it means the same on another rank."""
    if value is None or isinstance(value, str | bytes | numbers.Number | np.generic | enum.Enum):
        return True
    if is_array(value) or id(value) in seen:
        return True
    seen.add(id(value))
    if isinstance(value, dict):
        children: Iterable[Any] = [*value, *value.values()]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif isinstance(value, list | tuple | set | frozenset):
        children = value
    else:
        return False
    return all(_is_data(child, seen) for child in children)

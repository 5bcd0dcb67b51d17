"""What a job must not lose, and how it is committed."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from roundel import _core
from roundel._objects import broadcast_object
from roundel.elastic._commits import Mark
from roundel.elastic._copies import copy_of

# The values of HostChange. They are bits, and both together mean a mixed change.
_REMOVED, _ADDED = 1, 2


class HostsUpdatedInterrupt(RuntimeError):
    """The hosts of an elastic job have changed. `skip_sync` says that none was added."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class State:
    """A subclass supplies `save`, `restore` and `sync`, and may supply `reset`."""

    def __init__(
        self,
        bcast_object: Callable[..., Any] = broadcast_object,
        get_rank: Callable[[], int] = _core.rank,
    ) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], Any]] = []
        self._known_change = 0
        self._saved_mark = self._prepared_mark = Mark()
        # The rank whose state spreads, while `run` is calling `sync`.
        self._source: int | None = None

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
        """
        self._prepared_mark = Mark(self._saved_mark.serial + 1, self._saved_mark.commits + 1)
        try:
            self.check_host_updates()
        except HostsUpdatedInterrupt:
            self._finish_commit()
            raise
        self._finish_commit()

    def _finish_commit(self) -> None:
        self.save()
        self._saved_mark = self._prepared_mark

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
    """Each keyword becomes an attribute, whose value may be anything that can be pickled."""

    def __init__(
        self,
        bcast_object: Callable[..., Any] = broadcast_object,
        get_rank: Callable[[], int] = _core.rank,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        for name, value in kwargs.items():
            self._declare(name, value)
        self._saved_state: dict[str, Any] = copy_of(kwargs)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def _declare(self, name: str, value: Any) -> None:
        if name in vars(self) or callable(getattr(type(self), name, None)):
            raise ValueError(f"{type(self).__name__} needs the name {name!r} itself; use another")
        setattr(self, name, value)

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved_state}

    def _assign(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def save(self) -> None:
        self._saved_state = copy_of(self._values(), self._saved_state)

    def restore(self) -> None:
        self._assign(copy_of(self._saved_state))

    def sync(self) -> None:
        options = {"root_rank": self._source} if self._source else {}
        self._assign(self._bcast_object(self._values(), **options))
        if self._source is None:  # `run` saves only once all ranks have it.
            self.save()

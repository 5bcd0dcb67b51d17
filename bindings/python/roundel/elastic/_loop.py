"""Calls a training function again in each generation of the job, until it has returned in one."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from roundel import _core, _lifecycle, _process_sets
from roundel._codes import DEVICE, MISMATCH, PEER_LOST, STALLED, SYSTEM
from roundel._exceptions import code_of
from roundel._objects import allgather_object
from roundel.elastic._commits import BALLOT, Mark, Vote, decide
from roundel.elastic._state import HostsUpdatedInterrupt, State

T = TypeVar("T")

# A loss may first show as one of these, in NCCL, on a socket or as a rank that hangs.
_DOUBTFUL = (DEVICE, SYSTEM, STALLED, None)
# Those get this many more tries, and as many again after each stretch of commits without one.
_MOST_RETRIES = 2
_COMMITS_TO_FORGIVE = 10

# A framework's way to drop the steps that were under way when a generation ended.
abandon_steps: list[Callable[[], None]] = []


def generation() -> int | None:
    """How often the membership has changed, or None in a job that is not elastic."""
    number = _core.generation()
    return None if number < 0 else number


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Decorate a training function whose first argument is its `State`.

    All ranks start from one state. After a loss the function is called again with the state of the
    last commit, and when ranks come or go by plan, with the state as it is.
    """

    @functools.wraps(func)
    def wrapper(state: State, *args: Any, **kwargs: Any) -> T:
        if not isinstance(state, State):
            raise ValueError(f"the first argument must be a State, not {type(state).__name__}")
        return _Loop(state).run(lambda: func(state, *args, **kwargs))

    return wrapper


def _gather_votes(own: Vote) -> list[Vote]:
    """A newcomer may still be in `broadcast_parameters`, which it leaves on seeing votes."""
    while True:
        votes = allgather_object(own, BALLOT)
        if all(isinstance(vote, Vote) for vote in votes):
            return votes


class _Loop:
    def __init__(self, state: State) -> None:
        self._state = state
        self._is_elastic = generation() is not None
        # A newcomer registers the same ones on its way here. The function adds later ones again.
        self._process_sets = _process_sets.registered()
        # How the last generation ended here.
        self._has_ended = self._has_failed = self._may_skip_sync = False
        self._retries = 0
        self._commits_at_retry = 0
        self._last_size = 0
        # Whether the ranks' states were not of one shape.
        self._is_misfit = False

    def run(self, train: Callable[[], T]) -> T:
        if self._is_elastic:
            self._state.save()  # A checkpoint may have been loaded since the state was made.
        while True:
            try:
                self._resume()
                result = train()
                # Or the loss of a rank with a last duty, like saving the model, would go unseen.
                if self._is_elastic:
                    allgather_object(None, "elastic.finished")
                return result
            except HostsUpdatedInterrupt as interrupt:
                self._has_failed, self._may_skip_sync = False, interrupt.skip_sync
            except _core.RoundelInternalError as error:
                if not self._is_worth_retrying(error):
                    raise
                self._has_failed = True
            self._has_ended = True
            if self._is_elastic:
                _lifecycle.regroup(self._process_sets)
                for abandon in abandon_steps:
                    abandon()

    def _resume(self) -> None:
        state = self._state
        own = Vote(state._saved_mark, state._prepared_mark, self._has_failed, self._may_skip_sync)
        last_size, self._last_size = self._last_size, _core.size()
        votes = _gather_votes(own)
        if sum(vote.has_failed for vote in votes) < last_size:
            self._retries = 0  # Whatever it looked like, it was a loss or a planned change.
        verdict = decide(votes)
        if own.saved < own.prepared == verdict.mark:
            state._finish_commit()
        elif verdict.must_restore and self._has_ended:
            state.restore()
        state._prepared_mark = state._saved_mark
        if self._has_ended:
            state.on_reset()
        if verdict.must_sync:
            self._spread(verdict.source, verdict.mark)
        _core.confirm_state(verdict.mark.commits)

    def _spread(self, source: int, mark: Mark) -> None:
        """End in a commit, so that a second loss finds the state whole on all ranks or on none."""
        state = self._state
        state._source = source
        try:
            state.sync()
        except _core.RoundelInternalError as error:
            self._is_misfit = code_of(error) in (MISMATCH, None)
            raise
        finally:
            state._source = None
        state._prepared_mark = Mark(mark.serial + 1, mark.commits)
        allgather_object(None, "elastic.synced")
        state._finish_commit()

    def _is_worth_retrying(self, error: Exception) -> bool:
        code = code_of(error)
        if not self._is_elastic or isinstance(error, _core.NonFiniteError):
            return False
        is_misfit, self._is_misfit = self._is_misfit, False
        if is_misfit and self._state._saved_mark == Mark():
            return False  # A newcomer must not take those who hold the state down with it.
        if code not in _DOUBTFUL and not is_misfit:
            return code == PEER_LOST
        commits = self._state._saved_mark.commits
        if commits >= self._commits_at_retry + _COMMITS_TO_FORGIVE:
            self._retries = 0
        self._retries, self._commits_at_retry = self._retries + 1, commits
        if self._retries > _MOST_RETRIES:
            return False
        warnings.warn(f"going back to the last commit: {error}", RuntimeWarning, stacklevel=4)
        return True

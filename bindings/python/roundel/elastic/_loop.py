"""Calls a training function again in each generation of the job, until it has returned in one."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from roundel import _core, _process_sets
from roundel._codes import DEVICE, MISMATCH, PEER_LOST, STALLED, SYSTEM
from roundel._collectives.objects import allgather_object
from roundel._runtime import lifecycle
from roundel._runtime.exceptions import code_of
from roundel.elastic import _checkpoint, _joined_ranks
from roundel.elastic._nan_check import refusal
from roundel.elastic._recovery import BALLOT, Mark, Verdict, Vote, decide
from roundel.elastic._state import HostsUpdatedInterrupt, State, commit_lock

T = TypeVar("T")

# A loss may first show as one of these, in NCCL, on a socket or as a rank that hangs.
_DOUBTFUL = (DEVICE, SYSTEM, STALLED, None)
# Those get this many more tries, and as many again after each stretch of commits without one.
_MOST_RETRIES = 2
_COMMITS_TO_FORGIVE = 10

# A framework's way to drop the steps that were under way when a generation ended.
abandon_steps: list[Callable[[], None]] = []
# Its way to make survivors and newcomers agree, whichever parameters each has had in the past.
renumber_parameters: list[Callable[[], None]] = []
# ROUNDEL_RESUME is for the first state that this process runs with.
_has_started = False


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


def _first_source(votes: list[Vote]) -> int:
    for rank, vote in enumerate(votes):
        if vote.was_rank_zero:
            return rank
    raise RuntimeError(
        "rank 0 was lost before its state had reached the other ranks. It alone may have loaded a "
        "checkpoint, so the job will not go on from another rank's weights; launch it again"
    )


class _Loop:
    def __init__(self, state: State) -> None:
        self._state = state
        self._is_elastic = generation() is not None
        self._was_rank_zero = _core.rank() == 0
        self._writer = _checkpoint.CommitWriter(state)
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
        state = self._state
        state._ignore_new_attributes()
        with contextlib.ExitStack() as stack:
            state._is_running = True
            stack.callback(setattr, state, "_is_running", False)
            if self._is_elastic:
                state.save()  # A checkpoint may have been loaded since the state was made.
                stack.enter_context(self._writer)
                stack.enter_context(_joined_ranks.sharing_commits(state))
            return self._repeat(train)

    def _repeat(self, train: Callable[[], T]) -> T:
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
                lifecycle.regroup(self._process_sets)
                for abandon in abandon_steps:
                    abandon()

    def _resume(self) -> None:
        global _has_started
        state = self._state
        votes = self._vote()
        verdict = decide(votes)
        source, mark = verdict.source, verdict.mark
        if not verdict.must_restore and any(vote.non_finite for vote in votes):
            raise refusal(vote.non_finite for vote in votes)
        self._settle(verdict)
        path = None if _has_started or mark != Mark() else _checkpoint.resume_path()
        if path is not None:
            source, mark = _checkpoint.resume(state, path)
        elif mark == Mark():
            source = _first_source(votes)
        self._writer.run = votes[source].run
        if self._has_ended or path is not None:
            state._track_new_attributes()
            state.on_reset()
            state._ignore_new_attributes()
        if verdict.must_sync:
            self._spread(source, mark)
        _has_started = True
        if self._is_elastic:
            if generation():
                for renumber in renumber_parameters:
                    renumber()
            self._writer.remove_files_before(mark.commits)
        _core.confirm_state(mark.commits)

    def _vote(self) -> list[Vote]:
        state = self._state
        is_planned = self._has_ended and not self._has_failed
        own = Vote(
            state._saved_mark,
            state._prepared_mark,
            self._has_failed,
            self._may_skip_sync,
            self._was_rank_zero,
            state._find_non_finite() if is_planned else None,
            self._writer.run,
        )
        last_size, self._last_size = self._last_size, _core.size()
        votes = _gather_votes(own)
        if sum(vote.has_failed for vote in votes) < last_size:
            self._retries = 0  # Whatever it looked like, it was a loss or a planned change.
        return votes

    def _settle(self, verdict: Verdict) -> None:
        """Complete the commit that a loss has cut short, or go back to the one before."""
        state = self._state
        with commit_lock:
            if state._saved_mark < state._prepared_mark == verdict.mark:
                state._finish_commit()
            elif verdict.must_restore and self._has_ended:
                state.restore()
                state._take_received()
            state._prepared_mark = state._saved_mark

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

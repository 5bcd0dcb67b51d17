"""Decides which commit a new generation goes on from.

A commit has two phases. A rank *prepares* it by entering `commit()`, and *saves* once it has heard
that all ranks have. If a loss comes between the two, the rank's live state is still the prepared
one, so no second copy is needed: the survivors vote, and then all save or all restore. A rank that
has returned from `commit()` knows that all were prepared, so the commit stands even if it dies.
"""

from collections.abc import Sequence
from typing import NamedTuple

from roundel.elastic._nan_check import NonFiniteReport

# The name of the collective that opens each generation.
STATUS_EXCHANGE = "elastic.vote"


class CommitId(NamedTuple):
    """A point in the job's history. That of a worker which has yet to get the state is (0, 0)."""

    # Unlike `commits`, it also counts the commit that ends each spreading of the state.
    serial: int = 0
    commits: int = 0


class RankStatus(NamedTuple):
    saved: CommitId
    # The same as `saved`, unless the rank was in the middle of a commit.
    prepared: CommitId
    has_failed: bool
    may_skip_sync: bool
    # Whether it was rank 0 when it called the function. Only then has it loaded a checkpoint.
    was_rank_zero: bool = False
    # What is not finite in a state that was never committed, and is about to spread as it is.
    non_finite: NonFiniteReport | None = None
    # The id in the names of commit files.
    run: str = ""


class RecoveryPlan(NamedTuple):
    commit_id: CommitId
    # The lowest rank that has the state of that mark.
    source: int
    must_restore: bool
    must_sync: bool


def plan_recovery(statuses: Sequence[RankStatus]) -> RecoveryPlan:
    newest = max(status.saved for status in statuses)
    # Ranks that are further behind are newcomers, or were in `join` and had yet to get it.
    commit_id = min(status.prepared for status in statuses if status.prepared >= newest)
    holds = [commit_id in (status.saved, status.prepared) for status in statuses]
    has_failed = any(status.has_failed for status in statuses)
    may_skip_sync = all(holds) and all(status.may_skip_sync for status in statuses)
    return RecoveryPlan(commit_id, holds.index(True), has_failed, has_failed or not may_skip_sync)

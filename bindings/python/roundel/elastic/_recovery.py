"""Decides which commit a new generation goes on from.

A commit has two phases. A rank *prepares* it by entering `commit()`, and *saves* once it has heard
that all ranks have. If a loss comes between the two, the rank's live state is still the prepared
one, so no second copy is needed: the survivors vote, and then all save or all restore. A rank that
has returned from `commit()` knows that all were prepared, so the commit stands even if it dies.
"""

from collections.abc import Sequence
from typing import NamedTuple

from roundel.elastic._nan_check import Problem

# The name of the collective that opens each generation.
BALLOT = "elastic.vote"


class Mark(NamedTuple):
    """A point in the job's history. That of a worker which has yet to get the state is (0, 0)."""

    # Unlike `commits`, it also counts the commit that ends each spreading of the state.
    serial: int = 0
    commits: int = 0


class Vote(NamedTuple):
    saved: Mark
    # The same as `saved`, unless the rank was in the middle of a commit.
    prepared: Mark
    has_failed: bool
    may_skip_sync: bool
    # Whether it was rank 0 when it called the function. Only then has it loaded a checkpoint.
    was_rank_zero: bool = False
    # What is not finite in a state that was never committed, and is about to spread as it is.
    non_finite: Problem | None = None
    # The id in the names of commit files.
    run: str = ""


class Verdict(NamedTuple):
    mark: Mark
    # The lowest rank that has the state of that mark.
    source: int
    must_restore: bool
    must_sync: bool


def decide(votes: Sequence[Vote]) -> Verdict:
    newest = max(vote.saved for vote in votes)
    # Ranks that are further behind are newcomers, or were in `join` and had yet to get it.
    mark = min(vote.prepared for vote in votes if vote.prepared >= newest)
    holds = [mark in (vote.saved, vote.prepared) for vote in votes]
    has_failed = any(vote.has_failed for vote in votes)
    may_skip_sync = all(holds) and all(vote.may_skip_sync for vote in votes)
    return Verdict(mark, holds.index(True), has_failed, has_failed or not may_skip_sync)

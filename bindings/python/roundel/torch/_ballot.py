"""How the ranks of a process set learn which gradients the others have sent."""

from typing import NamedTuple
from zlib import crc32

import numpy as np

from roundel._codes import ALLREDUCE, Max
from roundel._core import RoundelInternalError, submit
from roundel._objects import allgather_object
from roundel._process_sets import ProcessSet, id_of
from roundel.torch._slot import Leg

# Where a rank stands when it is not in the `synchronize()` of the optimizer with that number.
IN_BACKWARD = -1
IN_COPY = -2


class Ballot(NamedTuple):
    place: int
    has_loss: bool
    # A digest of the names of all parameters wrapped so far.
    roster: int
    # For each flight: its slot's number, its leg, and whether it is wanted.
    flights: list[tuple[int, Leg, bool]]
    # The slots whose optimizers are gone. Ranks may differ in these and still say the same.
    retired: list[int]


def extend_roster(roster: int, name: str) -> int:
    return crc32(name.encode(), roster)


def vote(own: Ballot, process_set: ProcessSet, has_news: bool) -> dict[int, Ballot] | None:
    """None if all ranks say the same, which takes a few bytes to find out. Else each rank's ballot.

    One rank's `has_news` is enough to exchange the ballots. Ranks that have joined have no say.
    """
    # Unlike that of a string, the hash of integers is the same in every process.
    digest = hash((own.place - IN_COPY, own.has_loss, own.roster, *own.flights))
    extremes = np.array([digest, ~digest, has_news], np.int64)
    submit(ALLREDUCE, extremes, extremes, None, True, "optimizer.vote", id_of(process_set), Max)
    if extremes[0] == ~extremes[1] and not extremes[2]:
        return None
    gathered = allgather_object(own, "optimizer.ballots", process_set)
    ranks = process_set.ranks or []
    ballots = {rank: ballot for rank, ballot in zip(ranks, gathered, strict=True) if ballot}
    first = min(ballots)
    for rank, ballot in ballots.items():
        if ballot.roster != ballots[first].roster:
            raise RoundelInternalError(
                f"ranks {first} and {rank} have wrapped different parameters; every rank must "
                "create the same DistributedOptimizers and parameter groups in the same order"
            )
    return ballots


def check_same_optimizer(ballots: dict[int, Ballot]) -> None:
    first = min(ballots)
    for rank, ballot in ballots.items():
        if ballot.place != ballots[first].place:
            raise RoundelInternalError(
                f"rank {first} steps optimizer {ballots[first].place}, but rank {rank} steps "
                f"optimizer {ballot.place}; every rank must call the same step() and synchronize()"
            )

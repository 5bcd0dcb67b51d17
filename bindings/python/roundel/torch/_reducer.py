"""Brings the gradients of all optimizers on one process set to the same values on its ranks.

Ranks start flights on their own, as their gradients appear. A *round* closes them: the ranks vote
on what they sent, each stands in for the flights it lacks, and all flights land. A backward pass
holds one round. `synchronize` holds rounds until every rank is in it, and so stands in for passes
that this rank skipped. The optimizers share rounds, because the ranks need not agree on which of
them a backward pass reached.
"""

from collections.abc import Iterable

from torch import Tensor

from roundel import _core
from roundel._codes import Sum
from roundel._process_sets import ProcessSet, global_process_set
from roundel.torch._ballot import (
    IN_BACKWARD,
    IN_COPY,
    Ballot,
    check_same_optimizer,
    extend_roster,
    vote,
)
from roundel.torch._policy import IGNORE, Policy, wait
from roundel.torch._slot import Leg, Slot, separate_gradients


class Reducer:
    def __init__(self, process_set: ProcessSet) -> None:
        self.process_set = process_set
        self._optimizer_count = 0
        # False where there is nobody to reduce with.
        self.is_active = False
        # A sum that is reduced again must come from one rank only: the leader.
        self.is_leader = False
        # The policies of the gradients that the running backward pass has added to.
        self.reached: set[Policy] = set()
        # Dictionaries serve as ordered sets. An unsent slot's `.grad` has a local contribution.
        self.unsent: dict[Slot, None] = {}
        self.flying: dict[Slot, None] = {}
        self._slots: dict[int, Slot] = {}
        self._slot_count = 0
        # Ranks collect garbage at different times, so a slot stays until all have retired it.
        self._retired: list[int] = []
        self._retired_told = 0
        self._roster = 0
        # Passes since the last round that sent and did not wait. Their flights must not be mixed,
        # since the program may clear one pass's gradients and keep the next one's.
        self._wave = 0
        # For gradients that some ranks took only in `synchronize`: a rank that had them earlier.
        self._sources: dict[Slot, int] = {}
        self._copying = Policy(process_set, Sum, on_non_finite=IGNORE)
        self._session: object = None

    def number_optimizer(self) -> int:
        self._optimizer_count += 1
        return self._optimizer_count - 1

    def add(self, slot: Slot) -> None:
        slot.number = self._slot_count
        self._slots[slot.number] = slot
        self._slot_count += 1
        self._roster = extend_roster(self._roster, slot.name)

    def retire(self, slot: Slot) -> None:
        slot.retire()
        self._retired.append(slot.number)

    def refresh(self) -> None:
        """Catch up with `init`, `shutdown` and changes to the process set."""
        is_usable = _core.is_initialized() and self.process_set.process_set_id is not None
        # Every init makes a new list.
        session = global_process_set.ranks if is_usable else None
        if session is self._session:
            return
        self._session = session
        self.reached = set()
        for slot in self.flying:
            slot.flights, slot.shown = {}, None
        self.flying, self._sources, self._wave = {}, {}, 0
        ranks = self.process_set.ranks or []
        self.is_active = is_usable and len(ranks) > 1 and _core.rank() in ranks
        self.is_leader = self.is_active and _core.rank() == ranks[0]

    def send(self, slot: Slot) -> None:
        self.unsent.pop(slot, None)
        if slot.send(self._wave, slot.policy):
            self.flying[slot] = None

    def end_backward(self, completed: bool) -> None:
        reached, self.reached = self.reached, set()
        due = {policy for policy in reached if policy.is_due}
        if completed:
            for policy in reached:
                policy.count(passes=1)
            for slot in [s for s in self.unsent if s.policy in due and not s.has_wanted_flight()]:
                self.send(slot)
            for slot in self.unsent:
                if slot.policy in reached:
                    slot.local = slot.stamp()
            if any(policy.waits_in_backward for policy in due):
                self._round(IN_BACKWARD)
                return
        self._wave += bool(due)
        for slot in self.flying:
            slot.show()

    def synchronize(self, optimizer: int, slots: Iterable[Slot], has_loss: bool) -> bool:
        """Reduce what is left of the slots' gradients. Returns whether all ranks have a loss."""
        self._hide_all()
        left = [slot for slot in slots if slot in self.unsent or slot.was_assigned()]
        separate_gradients(left)
        for slot in left:
            if self._slots.get(slot.number) is slot:
                self.send(slot)
        while True:
            # What is about to be overwritten by a copy must first be counted.
            for slot in [slot for slot in self._sources if slot in self.unsent]:
                self.send(slot)
            ballots = self._round(optimizer, has_loss)
            if not ballots or all(ballot.place != IN_BACKWARD for ballot in ballots.values()):
                break
        if self._sources:
            self._copy_from_sources()
        if ballots is None:
            return has_loss
        check_same_optimizer(ballots)
        return all(ballot.has_loss for ballot in ballots.values())

    def drop_changed(self) -> None:
        """Clear every gradient that was changed in flight, so that the mistake raises only once."""
        for slot in self.flying:
            slot.drop_if_changed()

    def _hide_all(self) -> None:
        try:
            for slot in self.flying:
                slot.hide()
        except RuntimeError:
            self.drop_changed()
            for slot in self.flying:
                slot.show()
            raise

    def _copy_from_sources(self) -> None:
        """Repeat on the ranks that skipped a pass what the others did after it, like clipping."""
        sources, self._sources = self._sources, {}
        for slot, source in sources.items():
            if source != _core.rank():
                slot.parameter.grad = None
            elif slot.send(0, self._copying):
                self.flying[slot] = None
        self._round(IN_COPY)

    def _round(self, place: int, has_loss: bool = False) -> dict[int, Ballot] | None:
        self._hide_all()
        for slot in [slot for slot in self.unsent if slot.flights]:
            self.send(slot)
        flights = sorted(
            (slot.number, leg, flight.is_wanted)
            for slot in self.flying
            for leg, flight in slot.flights.items()
        )
        own = Ballot(place, has_loss, self._roster, flights, self._retired.copy())
        has_news, self._retired_told = len(own.retired) > self._retired_told, len(own.retired)
        ballots = vote(own, self.process_set, has_news)
        if ballots is not None:
            self._stand_in(ballots, place)
            self._forget_retired(ballots)
        self._land(place)
        return ballots

    def _forget_retired(self, ballots: dict[int, Ballot]) -> None:
        if len(ballots) == self.process_set.size():
            for number in set.intersection(*(set(ballot.retired) for ballot in ballots.values())):
                self.unsent.pop(self._slots.pop(number), None)
                self._retired.remove(number)
                self._retired_told -= 1

    def _stand_in(self, ballots: dict[int, Ballot], place: int) -> None:
        wanted: dict[tuple[int, Leg], bool] = {}
        for ballot in ballots.values():
            for number, leg, is_wanted in ballot.flights:
                wanted[number, leg] = is_wanted or wanted.get((number, leg), False)
        ahead = [rank for rank, ballot in ballots.items() if ballot.place == IN_BACKWARD]
        for (number, leg), is_wanted in sorted(wanted.items()):
            slot = self._slots[number]
            if leg not in slot.flights:
                if is_wanted:
                    self._prepare_share(slot)
                slot.stand_in(leg, self._copying if place == IN_COPY else slot.policy, is_wanted)
                self.flying[slot] = None
            slot.flights[leg].is_wanted = is_wanted
            if is_wanted and 0 < len(ahead) < len(ballots) and not slot.policy.is_sharded:
                self._sources[slot] = ahead[0]

    def _prepare_share(self, slot: Slot) -> None:
        if slot in self.unsent:
            del self.unsent[slot]
        elif (
            slot.policy.op == Sum
            and not (self.is_leader or slot.policy.is_sharded)
            and slot.holds_result()
        ):
            slot.parameter.grad = None

    def _land(self, place: int) -> None:
        """Wait for every flight, even after an error, so that their names can be used again."""
        problem: Exception | None = None
        for slot in list(self.flying):
            results: list[Tensor] = []
            verdict = None
            for leg in sorted(slot.flights):
                flight = slot.flights[leg]
                try:
                    result, why = wait(flight.pending, flight.tensor)
                except _core.RoundelInternalError as error:
                    problem = problem or error
                else:
                    if flight.is_wanted:
                        results.append(result)
                        verdict = verdict or why
            slot.flights = {}
            del self.flying[slot]
            if results:
                slot.land(results)
            if verdict and not slot.policy.skips_non_finite:
                problem = problem or _core.NonFiniteError(verdict)
            elif results and (verdict or slot.verdict) and place != IN_COPY:
                slot.note_verdict(verdict)
        self._wave = 0
        if problem is not None:
            raise problem

"""One set of workers with their ranks, from its seating until all have left it."""

import math

from roundel_launcher.driver.elastic.effects import Effects
from roundel_launcher.driver.elastic.host_manager import Worker


class Generation:
    """The one before the first has the number -1, and nobody in it."""

    def __init__(self, number: int, seated: list[Worker], now: float, effects: Effects) -> None:
        self.number = number
        # In the order of their ranks, with those that have gone since.
        self.seated = seated
        self.began = now
        # When a member was lost, or the first one sought a new seat.
        self.ended = math.inf if seated else now
        # What has become of it, for the line that tells of the next one.
        self.news: list[str] = []
        # The first error that a member has told of.
        self.trouble = ""
        self.has_lost_member = False
        # Whether one was lost otherwise than by exiting, and whether by the program's own fault.
        self.has_outcast = self.has_crashed = False
        self.is_surveyed = False
        self._is_void = self._is_change_announced = False
        self._effects = effects
        for rank, worker in enumerate(seated):
            worker.rank, worker.has_met = rank, False
            worker.has_state |= number == 0
            # Until it has met the others, it cannot be busy with anything else.
            worker.seeking, worker.blamed = math.inf, now

    def members(self) -> list[Worker]:
        return [worker for worker in self.seated if worker.is_in]

    def is_working(self) -> bool:
        return self.ended == math.inf

    def is_dwindling(self) -> bool:
        """Until one of the rest asks for a seat, they may all be finishing, or all failing."""
        return self.has_lost_member and not any(worker.is_seeking for worker in self.members())

    def is_mysterious(self) -> bool:
        """Whether it has failed although all its members live."""
        was_planned = self._is_change_announced and not self._is_void
        return bool(self.trouble) and not self.has_lost_member and not was_planned

    def is_setback(self) -> bool:
        return self.has_crashed or self.is_mysterious()

    def story(self) -> list[str]:
        return [self.trouble] * self.is_mysterious() + self.news

    def end(self, now: float) -> None:
        self.ended = min(self.ended, now)

    def void(self, reason: str, now: float) -> None:
        """End it at once, and not at its next commit."""
        self.end(now)
        if not self._is_void:
            self._is_void = True
            self._tell(f"void {self.number}", reason)

    def lose_member(self, text: str) -> None:
        self.has_lost_member = True
        self.news.append(text)

    def announce_change(self, kind: str) -> None:
        if not self._is_change_announced:
            self._is_change_announced = True
            self._tell(f"change {self.number} {kind}")

    def _tell(self, header: str, text: str = "") -> None:
        for worker in self.members():
            if not worker.is_seeking:
                self._effects.say(worker.number, header, text)

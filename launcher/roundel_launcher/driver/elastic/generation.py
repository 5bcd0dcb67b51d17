"""One set of workers with their ranks, and the job's progress from one such set to the next."""

import math

from roundel_launcher.driver.elastic.actions import Actions
from roundel_launcher.driver.elastic.host_manager import Worker

MAX_FAILURES = 5
# A generation that has lasted this long is taken to have done some work.
WORK_SECONDS = 60.0


class Generation:
    """Before the job's first generation, there is an empty one with the number -1."""

    def __init__(self, number: int, workers: list[Worker], now: float, actions: Actions) -> None:
        self.number = number
        # In the order of their ranks, including those that have gone since.
        self.workers = workers
        self.began = now
        # When a member was lost, or the first one asked for the next generation.
        self.ended = math.inf if workers else now
        # What has changed, for the log line of the next generation.
        self.changes: list[str] = []
        self.first_error = ""
        self.has_lost_member = False
        # Whether the launcher removed a member, and whether one exited by the program's own fault.
        self.has_evicted = self.has_crashed = False
        self.are_links_checked = False
        self._is_aborted = self._is_change_announced = False
        self._actions = actions
        for rank, worker in enumerate(workers):
            worker.rank, worker.is_initialized = rank, False
            worker.has_state |= number == 0
            # Its only work now is the rendezvous, so it is suspected until it has finished that.
            worker.waiting_since, worker.suspected_since = math.inf, now

    def members(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.is_active]

    def is_running(self) -> bool:
        return self.ended == math.inf

    def may_be_exiting(self) -> bool:
        """A member is gone. Until another asks to regroup, all may be finishing or failing."""
        return self.has_lost_member and not any(worker.is_waiting for worker in self.members())

    def has_unexplained_error(self) -> bool:
        """Whether it has failed although all its members are alive."""
        was_planned = self._is_change_announced and not self._is_aborted
        return bool(self.first_error) and not self.has_lost_member and not was_planned

    def is_programs_failure(self) -> bool:
        return self.has_crashed or self.has_unexplained_error()

    def reasons(self) -> list[str]:
        return [self.first_error] * self.has_unexplained_error() + self.changes

    def end(self, now: float) -> None:
        self.ended = min(self.ended, now)

    def abort(self, reason: str, now: float) -> None:
        """End it at once, and not at its next commit."""
        self.end(now)
        if not self._is_aborted:
            self._is_aborted = True
            self._notify(f"abort {self.number}", reason)

    def lose_member(self, text: str) -> None:
        self.has_lost_member = True
        self.changes.append(text)

    def announce_change(self, kind: str) -> None:
        if not self._is_change_announced:
            self._is_change_announced = True
            self._notify(f"change {self.number} {kind}")

    def _notify(self, header: str, text: str = "") -> None:
        for worker in self.members():
            if not worker.is_waiting:
                self._actions.notify(worker.number, header, text)


class Progress:
    """Tells a job that recovers from one that only fails again and again."""

    def __init__(self) -> None:
        # None for a program that does not report its commits.
        self.commits: int | None = None
        self._failures = 0
        self._longest_seconds = 0.0

    def note_generation(self, seconds: float, is_programs_failure: bool) -> None:
        self._longest_seconds = max(self._longest_seconds, seconds)
        if self.commits is None and seconds >= WORK_SECONDS:
            self._failures = 0
        self._failures += is_programs_failure

    def note_commits(self, commits: int) -> None:
        gain = commits - (self.commits or 0)
        # A loop that commits before its step gains one commit with each attempt.
        if gain > 1 or (gain == 1 and self._longest_seconds >= WORK_SECONDS):
            self._failures = 0
        if gain > 0:
            self._longest_seconds = 0.0
        self.commits = max(commits, self.commits or 0)

    def is_stuck(self, seconds: float) -> bool:
        """Whether to give up, now that one more generation has failed after that long."""
        return self._failures + 1 >= MAX_FAILURES and seconds < WORK_SECONDS

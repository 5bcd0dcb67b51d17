"""Tells a job that recovers from one that only fails again and again."""

MOST_SETBACKS = 5
# A generation that has lasted this long is taken to have done some work.
SECONDS_OF_WORK = 60.0


class Progress:
    def __init__(self) -> None:
        # None for a program that does not tell of its commits.
        self.commits: int | None = None
        self._setbacks = 0
        self._seconds = 0.0

    def note_generation(self, seconds: float, is_setback: bool) -> None:
        """It has ended after that long: through the program's own fault, if it is a setback."""
        self._seconds = max(self._seconds, seconds)
        if self.commits is None and seconds >= SECONDS_OF_WORK:
            self._setbacks = 0
        self._setbacks += is_setback

    def note_commits(self, commits: int) -> None:
        gain = commits - (self.commits or 0)
        # A loop that commits before its step gains one with each attempt.
        if gain > 1 or (gain == 1 and self._seconds >= SECONDS_OF_WORK):
            self._setbacks = 0
        if gain > 0:
            self._seconds = 0.0
        self.commits = max(commits, self.commits or 0)

    def is_stuck(self, seconds: float) -> bool:
        """With one more setback, of a generation that has lasted that long."""
        return self._setbacks + 1 >= MOST_SETBACKS and seconds < SECONDS_OF_WORK

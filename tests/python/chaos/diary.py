"""What the workers write down, and what must be true of it."""

import collections
import json
from typing import NamedTuple


class Entry(NamedTuple):
    # "resumed" at the start of each generation, "committed" after each step, and "finished".
    event: str
    generation: int
    rank: int
    size: int
    host: str
    pid: int
    step: int
    # Of the model, the optimizer and the scheduler.
    digest: str
    accuracy: float = 0.0


class Diary:
    def __init__(self, path):
        path.touch()
        self._path = path
        self._position = 0
        self.entries = []

    def write(self, entry):
        with self._path.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def read(self):
        with self._path.open("rb") as file:
            file.seek(self._position)
            for line in file.read().split(b"\n")[:-1]:
                self._position += len(line) + 1
                self.entries.append(Entry(*json.loads(line)))

    def step(self):
        return max((entry.step for entry in self.entries), default=0)

    def whole_generation(self):
        """The latest one's members, or none while some have yet to resume."""
        resumed = [entry for entry in self.entries if entry.event == "resumed"]
        latest = max((entry.generation for entry in resumed), default=0)
        members = sorted(entry for entry in resumed if entry.generation == latest)
        return members if members and len(members) == members[0].size else []

    def check(self):
        """Returns the number of generations that trained."""
        digests, generations = collections.defaultdict(set), collections.defaultdict(list)
        for entry in self.entries:
            digests[entry.step].add(entry.digest)
            generations[entry.generation].append(entry)
        # A step that two groups had both taken would show here too.
        assert not (forks := {s: d for s, d in digests.items() if len(d) > 1}), forks
        reached = 0
        for number, entries in sorted(generations.items()):
            starts = {entry.step for entry in entries if entry.event == "resumed"}
            assert len(starts) == 1, f"generation {number} resumed at the steps {starts}"
            assert min(starts) >= reached, f"generation {number} lost step {reached}: {starts}"
            reached = max(entry.step for entry in entries)
        return len(generations)

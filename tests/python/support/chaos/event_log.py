"""The log that the workers write, and the checks on it."""

import collections
import json
import math
from typing import NamedTuple


class Entry(NamedTuple):
    # "resumed" at the start of each generation, and "committed" after each step.
    event: str
    generation: int
    rank: int
    size: int
    host: str
    pid: int
    step: int
    # Of the bits of the model, the optimizer and the scheduler.
    digest: str
    # One number made from the weights. It depends on the job's size only by rounding.
    weights: float


class EventLog:
    def __init__(self, path):
        path.touch()
        self._path = path
        self._position = 0
        self._entries = []
        self._resumed = collections.defaultdict(list)
        self.step = 0

    def write(self, entry):
        with self._path.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def read(self):
        with self._path.open("rb") as file:
            file.seek(self._position)
            for line in file.read().split(b"\n")[:-1]:
                self._position += len(line) + 1
                self._entries.append(entry := Entry(*json.loads(line)))
                self.step = max(self.step, entry.step)
                if entry.event == "resumed":
                    self._resumed[entry.generation].append(entry)

    def whole_generation(self):
        """The latest one's members, or none while some have yet to resume."""
        members = sorted(self._resumed[max(self._resumed)]) if self._resumed else []
        return members if members and len(members) == members[0].size else []

    def check(self, undisturbed_weights):
        """Returns the number of generations that trained."""
        digests, generations = collections.defaultdict(set), collections.defaultdict(list)
        for entry in self._entries:
            digests[entry.step].add(entry.digest)
            generations[entry.generation].append(entry)
            expected = undisturbed_weights[entry.step]
            assert math.isclose(entry.weights, expected, abs_tol=1e-9), (entry, expected)
        # A step that two groups had both taken would show here too.
        assert not (forks := {s: d for s, d in digests.items() if len(d) > 1}), forks
        reached = 0
        for number, entries in sorted(generations.items()):
            starts = {entry.step for entry in entries if entry.event == "resumed"}
            assert len(starts) == 1, f"generation {number} resumed at the steps {starts}"
            assert min(starts) >= reached, f"generation {number} lost step {reached}: {starts}"
            reached = max(entry.step for entry in entries)
        return len(generations)

"""Reads the flight recorder's dumps."""

import json
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from roundel_launcher.commands.report.formatting import shortened
from roundel_launcher.commands.report.stored import PARSE_ERRORS, field, job_size, optional
from roundel_launcher.common.errors import LaunchError

FILE_PATTERN = "*.rank-*.json"
MAX_DUMP_BYTES = 64 << 20
CONTROLS = {"join", "add_process_set", "remove_process_set"}
# In the order in which the runtime compares them.
ATTRIBUTES = {
    "op": "operation",
    "reduce": "reduce op",
    "root": "root",
    "device": "device",
    "tensors": "number of tensors",
    "dtype": "dtype",
    "shape": "shape",
}


@dataclass(frozen=True, slots=True)
class Operation:
    set: str
    seq: int | None
    op: str
    name: str
    state: str
    attributes: dict[str, Any]
    error: str | None
    message: str | None
    request_label: str | None = None

    @staticmethod
    def parse(record: Any) -> "Operation":
        optional(record, "shape", list)
        return Operation(
            field(record, "set", str),
            optional(record, "seq", int),
            field(record, "op", str),
            field(record, "name", str),
            field(record, "state", str),
            {
                attribute: record[key]
                for key, attribute in ATTRIBUTES.items()
                if record.get(key) is not None
            },
            optional(record, "error", str),
            optional(record, "message", str),
            optional(record, "label", str),
        )

    @property
    def match_key(self) -> str | None:
        """Each member's n-th operation with this key is matched with every other member's."""
        return None if self.op in CONTROLS else self.name

    @property
    def label(self) -> str:
        return self._kind_and_name + self._suffix

    @property
    def _suffix(self) -> str:
        return f" ({shortened(self.request_label)})" if self.request_label else ""

    @property
    def _kind_and_name(self) -> str:
        if self.op in CONTROLS:
            return self.op
        return f"{self.op} '{shortened(self.name)}'" if self.name else f"an unnamed {self.op}"

    def __str__(self) -> str:
        form = " ".join(
            str(self.attributes[key]) for key in ("dtype", "shape") if key in self.attributes
        )
        return f"{self._kind_and_name} of {shortened(form)}{self._suffix}" if form else self.label


@dataclass(frozen=True)
class Failure:
    code: str
    message: str
    time: int
    is_from_peer: bool  # Another rank had it, and reported it to this one.


@dataclass(frozen=True)
class ProcessSet:
    id: int | None
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Dump:
    """One rank's dump. Its completed operations are kept in `Job.completed`."""

    rank: int
    host: str
    pid: int
    time: datetime
    failure: Failure | None
    has_wrapped: bool
    matched: dict[str, int]
    unfinished: list[Operation]
    latest: Operation | None


class Job:
    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = size
        self.dumps: dict[int, Dump] = {}
        self.sets: dict[str, ProcessSet] = {}
        # By set and sequence number. Members agree on these, so one rank's record is enough.
        self.completed: dict[str, dict[int, Operation]] = defaultdict(dict)

    @property
    def time(self) -> datetime:
        return max(dump.time for dump in self.dumps.values())

    def add(self, record: Any) -> None:
        """Add a dump. If it is damaged, raise and leave the job unchanged."""
        listed = field(record, "sets", list)
        sets = {field(each, "set", str): self._parse_set(each) for each in listed}
        operations = field(record, "operations", list)
        completed, unfinished = [], []
        for each in operations:
            if each["state"] != "done":
                unfinished.append(Operation.parse(each))
            elif each["seq"] not in self.completed[each["set"]]:
                completed.append((field(each, "seq", int), Operation.parse(each)))
        dump = Dump(
            rank=self._check_rank(record["rank"]),
            host=field(record, "host", str),
            pid=field(record, "pid", int),
            time=datetime.fromtimestamp(field(record, "time", int) / 1e6),
            failure=_parse_failure(record["failure"]) if record.get("failure") else None,
            has_wrapped=field(record, "dropped", int) > 0,
            matched={each["set"]: field(each, "matched", int) for each in listed},
            unfinished=unfinished,
            latest=Operation.parse(operations[-1]) if operations else None,
        )
        if dump.time >= self.dumps.get(dump.rank, dump).time:
            self.dumps[dump.rank] = dump
        self.sets |= sets
        for seq, operation in completed:
            self.completed[operation.set][seq] = operation

    def _parse_set(self, record: Any) -> ProcessSet:
        ranks = tuple(map(self._check_rank, field(record, "ranks", list)))
        return ProcessSet(optional(record, "id", int), ranks)

    def _check_rank(self, rank: Any) -> int:
        if type(rank) is not int or not 0 <= rank < self.size:
            raise ValueError(f"it names a rank that a job of {self.size} does not have")
        return rank


def _parse_failure(record: Any) -> Failure:
    return Failure(
        field(record, "code", str),
        field(record, "message", str),
        field(record, "time", int),
        bool(record.get("heard")),
    )


@dataclass(frozen=True)
class Collection:
    jobs: list[Job]  # The latest is first.
    unreadable: list[str]


def read(paths: list[Path]) -> Collection:
    jobs: dict[str, Job] = {}
    unreadable = []
    for file in (file for path in paths for file in _files_of(path)):
        try:
            record = _load(file)
            size = job_size(record, "dump", file)
            name = field(record, "job", str)
            job = jobs.get(name) or Job(name, size)
            job.add(record)
            jobs[name] = job
        except KeyError as error:
            unreadable.append(f'{file}: "{error.args[0]}" is missing')
        except json.JSONDecodeError as error:
            unreadable.append(f"{file}: it is cut off or is not JSON, at line {error.lineno}")
        except (*PARSE_ERRORS, OSError) as error:
            unreadable.append(f"{file}: {getattr(error, 'strerror', error)}")
    if not jobs:
        raise LaunchError(f"no dump or timeline can be read: {unreadable[0]}")
    return Collection(sorted(jobs.values(), key=lambda job: job.time, reverse=True), unreadable)


def _files_of(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := sorted(file for file in path.iterdir() if file.match(FILE_PATTERN)):
        return files
    raise LaunchError(
        f"{path} holds no dumps ({FILE_PATTERN}); give the folder that the job's error names, "
        "or a timeline's file"
    )


def _load(file: Path) -> Any:
    if file.stat().st_size > MAX_DUMP_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_DUMP_BYTES >> 20} MiB for a dump")
    if not file.is_file():
        raise ValueError("it is not a regular file")
    return json.loads(file.read_text(encoding="utf-8-sig", errors="replace"))

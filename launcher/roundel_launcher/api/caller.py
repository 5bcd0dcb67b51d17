"""The caller's side. The launcher takes over signals and variables, so it is another process."""

import contextlib
import os
import pickle
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import cloudpickle

from roundel._limits import MAX_RANKS
from roundel_launcher.api.messages import Call as Call
from roundel_launcher.api.messages import Inbox, Outcome
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.lines import read_in_background
from roundel_launcher.driver.output import RankFiles

TAG = re.compile(rb"\[(\d{1,9})\]<std(?:out|err)>:")
BAD_USAGE = 2


class OutputParser:
    """Sorts the launcher's lines into outcomes, its own messages, and the ranks' output."""

    def __init__(
        self,
        files: RankFiles | None,
        streams: Mapping[str, IO[str] | None] | None = None,
        shows_time: bool = False,
        on_log: Callable[[Any], None] | None = None,
    ) -> None:
        self.mark = secrets.token_hex(16)
        self.inbox = Inbox(on_log)
        self.notices: list[str] = []
        self._files = files
        self._streams = streams or {}
        self._shows_time = shows_time

    def take(self, stream: str, line: bytes) -> None:
        if tag := TAG.match(line):
            text, mark, piece = line[tag.end() :].partition(self.mark.encode())
            if mark:
                self.inbox.add(int(tag[1]), piece)
                if not text:
                    return
            line = time.ctime().encode() * self._shows_time + tag[0] + text
            if self._files:
                self._files.append(int(tag[1]), stream, text + b"\n")
        shown = line.decode(errors="replace")
        if not tag and stream == "stderr":
            self.notices.append(shown)
        # A notebook shows what is written to these objects, and not to the descriptors.
        print(shown, file=self._streams.get(stream) or getattr(sys, stream), flush=True)


def run(
    call: Call,
    size: int,
    flags: list[str],
    executable: str | os.PathLike[str] | None,
    output_folder: str | None,
) -> list[Any]:
    # Another Python has packages of its own, and is given only the program's folder.
    search_path = [os.path.abspath(folder) for folder in sys.path[: 1 if executable else None]]
    payload = pickle.dumps((search_path, cloudpickle.dumps(call)))
    parser = OutputParser(_files(output_folder, size))
    python = os.fspath(executable or sys.executable)
    worker = [
        os.path.abspath(python) if os.sep in python else python,
        "-m",
        f"{__package__}.worker",
    ]
    words = [*flags, "--", *worker, parser.mark, os.getcwd()]
    status = wait(start_launcher(words, payload), parser.take)
    if any(flag.startswith(("--min-np", "--host-discovery-script")) for flag in flags):
        return elastic_results(status, parser)
    return results(status, size, parser)


def results(status: int, size: int, parser: OutputParser, has_summary: bool = False) -> list[Any]:
    outcomes = parser.inbox.outcomes
    if status == 0 and len(outcomes) == size and not any(o.error for o in outcomes.values()):
        return [pickle.loads(outcomes[rank].pickled) for rank in range(size)]
    raise error_of(status, size, outcomes, parser.notices, has_summary)


def elastic_results(status: int, parser: OutputParser) -> list[Any]:
    """Those of the last generation. The job may have recovered from errors in earlier ones."""
    outcomes, notices = parser.inbox.outcomes, parser.notices
    if status == 0:
        results = sorted((o for o in outcomes.values() if not o.error), key=lambda o: o.rank)
        return [pickle.loads(outcome.pickled) for outcome in results]
    ends = (at for at, n in enumerate(notices) if re.match("roundel: the job (failed|cannot)", n))
    error = error_of(status, 0, {}, notices[next(ends, 0) :])
    own = [o for o in outcomes.values() if o.error and not o.is_internal]
    with contextlib.suppress(Exception):
        if isinstance(cause := pickle.loads(own[-1].pickled), Exception):
            error.__cause__ = cause
    raise error


def _files(folder: str | None, size: int) -> RankFiles | None:
    try:
        return RankFiles(Path(folder), size) if folder and size <= MAX_RANKS else None
    except LaunchError as error:
        raise ValueError(str(error)) from None


def start_launcher(
    words: list[str], payload: bytes, settings: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """The job ends if the calling thread does."""
    command = "horovodrun" if "horovod" in sys.modules else "run"  # This is `horovod.run` too.
    variables = {**os.environ, **(settings or {})}
    # The launcher runs in another directory, so relative paths must be resolved here.
    if search := variables.get("PYTHONPATH"):
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search.split(os.pathsep)))
    if folder := variables.get("ROUNDEL_DUMP_DIR"):
        variables["ROUNDEL_DUMP_DIR"] = os.path.abspath(folder)
    with tempfile.TemporaryFile() as standard_input:
        standard_input.write(payload)
        standard_input.seek(0)
        return subprocess.Popen(
            [sys.executable, "-m", f"{__package__}", command, *words],
            stdin=standard_input,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd="/",  # Every host has it. Ranks then enter the caller's directory if they can.
            env=variables,
            start_new_session=True,  # Ctrl-C is to reach it only once.
        )


def wait(launcher: subprocess.Popen[bytes], take: Callable[[str, bytes], None]) -> int:
    """Pass its lines to `take`, and return its exit status. An exception here ends the job."""
    assert launcher.stdout and launcher.stderr
    lines, open_pipes = read_in_background(launcher.stdout, launcher.stderr), {0, 1}

    # On the caller's thread, so that a notebook shows the output in the calling cell.
    def read() -> None:
        while open_pipes:
            index, line = lines.get()
            if line:
                take(("stdout", "stderr")[index], line.removesuffix(b"\n"))
            else:
                open_pipes.remove(index)

    with launcher:
        try:
            read()
        except BaseException:
            launcher.send_signal(signal.SIGINT)
            launcher.wait()
            with contextlib.suppress(Exception):
                read()  # Its last lines say where an elastic job's commit is.
            raise
    return launcher.returncode


def error_of(
    status: int,
    size: int,
    outcomes: dict[int, Outcome],
    notices: list[str],
    has_summary: bool = False,
) -> Exception:
    """With `has_summary`, the launcher's summary follows even a rank's own exception."""
    failures = sorted(
        ((r, o) for r, o in outcomes.items() if o.error), key=lambda f: f[1].is_internal
    )
    own = [n.removeprefix("roundel: ") for n in notices if n.startswith("roundel")] or notices[-5:]
    if failures:
        rank, outcome = failures[0]
        parts = [f"rank {rank} raised {outcome.error}", *own * (has_summary or outcome.is_internal)]
        error = RuntimeError("\n".join([*parts, "", outcome.traceback.rstrip()]))
        with contextlib.suppress(Exception):  # Many exceptions cannot be unpickled.
            error.__cause__ = pickle.loads(outcome.pickled)
        return error
    if status == BAD_USAGE and not outcomes and not any(re.search(r"rank \d", n) for n in own):
        return ValueError("\n".join(own))
    silent = [str(rank) for rank in range(size) if rank not in outcomes]
    lack = f", with no result from rank {', '.join(silent[:8])}" if silent else ""
    return RuntimeError("\n".join([f"the job ended with status {status}{lack}", *own]))

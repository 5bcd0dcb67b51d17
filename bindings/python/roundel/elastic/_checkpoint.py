"""Writes the last commit to a file when this worker stops early, and resumes a job from one.

A background thread writes the file, since the program may be busy or stuck when the job ends. The
thread takes its requests from the launcher's agent on this host.
"""

import contextlib
import json
import math
import os
import secrets
import select
import socket
import tempfile
import threading
from pathlib import Path
from typing import IO

from roundel import _core
from roundel._collectives.objects import allgather_object
from roundel._runtime import settings
from roundel.elastic import _commit_file
from roundel.elastic._recovery import CommitId
from roundel.elastic._serialize import StatePickler
from roundel.elastic._state import State, commit_lock


def _absolute(path: str) -> Path:
    """Resolve a path against the launch directory, since the program may have changed its own."""
    start = os.environ.get("PWD", "") if "ROUNDEL_LAUNCHER" in os.environ else ""
    return Path(start, path).absolute()


class CommitWriter:
    """A context in which the last commit is written to a file if the worker has to stop.

    That happens when the agent requests it or is lost, before SIGTERM ends the process, and when an
    exception leaves the context. It does not happen if the launcher has removed this worker from
    the job.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._folder = _absolute(settings.text("ROUNDEL_COMMIT_DIR"))
        # Part of the file names. All workers adopt the id of the rank whose state they receive.
        self.run = secrets.token_hex(4)
        self._thread = threading.Thread(target=self._serve, name="roundel-rescue", daemon=True)
        self._must_write, self._is_exiting = True, False
        self._process = os.getpid()

    def __enter__(self) -> None:
        self._agent = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._sigterm = os.eventfd(0)
        # Another launcher may have no such socket.
        with contextlib.suppress(KeyError, OSError):
            self._agent.connect(f"\0{os.environ['ROUNDEL_LAUNCHER']}-rescue")
            self._agent.send(os.environ["ROUNDEL_ELASTIC"].encode())
            _core.defer_sigterm(self._sigterm)
            self._thread.start()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if os.getpid() != self._process:
            return  # This is a forked child, and the connection belongs to its parent.
        is_failed_exit = isinstance(error, SystemExit) and bool(error.code)
        self._must_write = isinstance(error, Exception | KeyboardInterrupt) or is_failed_exit
        self._is_exiting = True
        if self._thread.is_alive():
            self._agent.shutdown(socket.SHUT_RD)
            self._thread.join()
        self._agent.close()
        os.close(self._sigterm)
        if error is None:
            self.remove_files_before(math.inf)

    def remove_files_before(self, commits: float) -> None:
        _commit_file.remove_older(self._folder, self.run, commits)

    def _serve(self) -> None:
        try:
            self._answer_request()
        finally:
            _core.stop_deferring_sigterm()

    def _answer_request(self) -> None:
        request = self._receive()
        if request == b"release" or not (request or self._must_write):
            self._send({})
            return
        # The lock blocks further commits, which resuming from this file would undo.
        with commit_lock:
            self._send(self._write())
            while self._receive():
                pass
            if not self._is_exiting:
                self._state._closing_reason = "this worker leaves the job, whose launcher is gone"

    def _receive(self) -> bytes:
        """Return no bytes if the agent is lost, the context has exited, or SIGTERM has arrived."""
        poller = select.poll()
        poller.register(self._agent, select.POLLIN)
        poller.register(self._sigterm, select.POLLIN)
        poller.poll()
        with contextlib.suppress(OSError):
            return self._agent.recv(64, socket.MSG_DONTWAIT)
        return b""

    def _send(self, report: dict[str, object]) -> None:
        with contextlib.suppress(OSError):
            self._agent.send(json.dumps(report).encode(), socket.MSG_NOSIGNAL)

    def _write(self) -> dict[str, object]:
        state, problem = self._state, ""

        def dump(file: IO[bytes]) -> None:
            if state._received is None:
                StatePickler(file).dump(state._export())
            else:
                file.write(state._received)

        for folder in self._folder, Path(tempfile.gettempdir()):
            try:
                # Finish the commit in progress, since it may have returned on a rank that is now
                # lost.
                state._finish_commit()
                if (commits := state._saved_id.commits) == 0:
                    return {}
                path = _commit_file.write(folder, self.run, commits, dump)
                return {"path": str(path), "commits": commits}
            except Exception as error:
                problem = problem or f"{type(error).__name__}: {error}"[:1000]
        return {"problem": problem}


def resume_path() -> Path | None:
    return _absolute(path) if (path := settings.text("ROUNDEL_RESUME")) else None


def resume(state: State, path: Path) -> tuple[int, CommitId]:
    """Load the file on one rank, since it need not be on every host.

    Returns that rank and the commit's id.
    """
    found, commits, problem = path, -1, None
    try:
        found, commits = _commit_file.find(path)
    except (OSError, ValueError) as error:
        problem = error
    found_by_rank = allgather_object((commits, problem), "elastic.commit_files")
    # If no rank can read it, prefer an error about a bad file to one about a missing file.
    preference = [
        (count, not isinstance(error, FileNotFoundError)) for count, error in found_by_rank
    ]
    source = preference.index(max(preference))
    reason = None
    if _core.rank() == source:
        try:
            if problem is not None:
                raise problem
            with commit_lock:
                state._import(_commit_file.read(found))
        except FileNotFoundError:
            reason = f"cannot resume from {found}: none of the job's hosts has it"
        except Exception as error:
            reason = f"cannot resume from {found}: {error}"
    if reason := allgather_object(reason, "elastic.resumed")[source]:
        raise ValueError(reason)
    return source, CommitId(0, found_by_rank[source][0])

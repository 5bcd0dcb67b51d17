"""Starts an agent through any command that opens a shell on its host."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import IO

from roundel import __version__
from roundel_launcher.agent.messages import Disconnected, LoginOutput, Message
from roundel_launcher.agent.stream import GREETING, MessageStream
from roundel_launcher.common import signals

# The job's exit status after a host is lost. It is the one that ssh has for its own errors.
CONNECTION_LOST = 255
EXIT_TIMEOUT = 5.0
# The variables that the agent's Python needs to start. `CheckHost` carries the others.
STARTUP_VARIABLES = re.compile(r"PATH|LD_LIBRARY_PATH|LANG|LC_[A-Z]+|PYTHON(HOME|USERBASE|UTF8)")


class ShellChannel:
    """The shell gets its script on standard input, so that `ps` shows no variable."""

    def __init__(self, command: Sequence[str]) -> None:
        self._login_output = ""
        self._may_send = threading.Event()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        # In a session of its own, Ctrl-C reaches the agent only as a message.
        with signals.blocked():
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                start_new_session=True,
            )
        assert self._process.stdin and self._process.stdout
        self._incoming: IO[bytes] = self._process.stdout
        self._stream = MessageStream(self._incoming, self._process.stdin)
        self._stream.write(os.fsencode(_startup_script()))

    def serve(self, deliver: Callable[[Message], None]) -> None:
        with self._incoming, self._stderr:
            if (version := self._read_greeting()) is None:
                deliver(self._start_failure())
            elif version != __version__:
                text = f"it has Roundel {version}, but the launcher is {__version__}"
                deliver(Disconnected(text, 2, "version"))
            else:
                self._may_send.set()
                if self._login_output:
                    deliver(LoginOutput(self._login_output))
                while message := self._stream.receive():
                    deliver(message)
                text = f"the connection was lost ({self._last_error()})"
                deliver(Disconnected(text, CONNECTION_LOST))

    def send(self, message: Message) -> None:
        self._may_send.wait()  # Before the greeting, the shell could take it for its script.
        self._stream.send(message)

    def close(self) -> None:
        self._stream.close()
        self._may_send.set()

    def kill(self, timeout: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):  # Another thread may have reaped it.
                os.killpg(self._process.pid, signal.SIGKILL)

    def _read_greeting(self) -> str | None:
        """Returns the agent's version."""
        for line in self._incoming:
            if line.startswith(GREETING):
                return line.removeprefix(GREETING).decode(errors="replace").strip()[:80]
            self._login_output = self._login_output or line.decode(errors="replace").strip()
        return None

    def _start_failure(self) -> Disconnected:
        text = (
            f"{sys.executable} cannot start Roundel {__version__} there ({self._last_error()}); "
            "install it at the same path on every host"
        )
        return Disconnected(text, 2, "start")

    def _exit_status(self) -> int | None:
        """None if the command keeps running although no more messages can be read from it."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(EXIT_TIMEOUT)
        return None

    def _stderr_text(self) -> str:
        file = self._stderr.fileno()
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace").strip()

    def _last_error(self) -> str:
        if (status := self._exit_status()) is None:
            return "something besides Roundel writes to it, such as a job of the login's files"
        lines = self._stderr_text().splitlines() or self._login_output.splitlines()
        return lines[-1].strip() if lines else f"status {status}"


def _startup_script() -> str:
    variables = {k: v for k, v in os.environ.items() if STARTUP_VARIABLES.fullmatch(k)}
    if search := os.environ.get("PYTHONPATH"):
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search.split(os.pathsep)))
    exports = "".join(f"export {k}={shlex.quote(v)}\n" for k, v in variables.items())
    # `python -m` imports from the current folder, where a user's file may shadow a module.
    return f"{exports}cd /\nexec {shlex.quote(sys.executable)} -m roundel_launcher.agent\n"

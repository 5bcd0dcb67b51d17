"""The launcher's end of an agent: starts it, over ssh if need be, and hears what it says."""

import contextlib
import functools
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

from roundel import __version__
from roundel_launcher.common.channel import GREETING, Channel, Message
from roundel_launcher.common.hosts import Host
from roundel_launcher.driver.output import Sink, SinkOpener

# Nobody could answer a prompt, and a host that falls silent must not hold the job for ever.
SSH_OPTIONS = "BatchMode=yes ConnectTimeout=15 ServerAliveInterval=15 ServerAliveCountMax=4"
SSH_FAILED = 255
SECONDS_TO_EXIT = 5.0
# What Python needs to start there as it does here. The rest of the environment follows later.
STARTUP_VARIABLES = re.compile(r"PATH|LD_LIBRARY_PATH|LANG|LC_[A-Z]+|PYTHON(HOME|USERBASE|UTF8)")


@dataclass(frozen=True)
class Ssh:
    port: int | None = None
    identity_file: str | None = None

    def command(self, host: Host) -> list[str]:
        """Opens a shell that reads its script from standard input, where no `ps` shows it."""
        words = ["ssh", "-T", *(f"-o{option}" for option in SSH_OPTIONS.split())]
        values = {"-p": host.port or self.port, "-i": self.identity_file, "-l": host.user}
        for flag, value in values.items():
            words += [flag, str(value)] if value else []
        return [*words, "--", host.name, "exec /bin/sh"]


class RemoteAgent:
    """Calls `deliver` from a thread: with "ready", the agent's messages, and at last "gone"."""

    def __init__(
        self,
        host: Host,
        ssh: Ssh | None,
        open_sink: SinkOpener,
        deliver: Callable[["RemoteAgent", Message], None],
        module: str = "roundel_launcher.agent.agent",
    ) -> None:
        self.host = host
        # The first line that the login printed before the agent's greeting.
        self.noise = ""
        self.input_is_wanted = threading.Semaphore()
        self._is_local = ssh is None
        self._open_sink = functools.cache(open_sink)
        # Not bound to `self`: a reference cycle would keep a lost agent's files open.
        self._deliver = deliver
        self._silent_since = math.inf
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
        # In a session of its own, Ctrl-C reaches it only as a message.
        self._process = subprocess.Popen(
            ssh.command(host) if ssh else ["/bin/sh"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._complaints,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._channel = Channel(self._process.stdout, self._process.stdin)
        self.send = self._channel.send
        self._channel.write(os.fsencode(_startup_script(module)))
        threading.Thread(target=self._listen, args=[self._process.stdout], daemon=True).start()

    def seconds_of_silence(self) -> float:
        """Time that the launcher spends in passing output on does not count."""
        return time.monotonic() - self._silent_since

    def hang_up(self) -> None:
        """The agent then kills its ranks, and exits."""
        self._channel.close()

    def wait_or_kill(self, deadline: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)

    def complaints(self) -> str:
        """What ssh, the login and the agent have written to standard error."""
        file = self._complaints.fileno()
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace").strip()

    def _listen(self, incoming: IO[bytes]) -> None:
        if (version := self._await_greeting(incoming)) is None:
            self._deliver(self, {"kind": "gone", **self._why_it_never_started(), "status": 2})
            return
        if version != __version__:
            text = f"it has Roundel {version}, but the launcher is {__version__}"
            self._deliver(self, {"kind": "gone", "cause": "version", "text": text, "status": 2})
            return
        self._deliver(self, {"kind": "ready"})
        sinks: set[Sink] = set()
        while message := self._receive():
            match message:
                case {"kind": "output", "rank": int() | None, "stream": "stdout" | "stderr"}:
                    sinks.add(sink := self._open_sink(message["rank"], message["stream"]))
                    sink(message["data"])
                case {"kind": "input taken"}:
                    self.input_is_wanted.release()
                case {"kind": kind} if kind not in ("pulse", "output"):
                    self._deliver(self, message)
        for sink in sinks:
            sink(b"")
        text = f"the connection was lost ({self._last_words()})"
        self._deliver(self, {"kind": "gone", "text": text, "status": SSH_FAILED})

    def _await_greeting(self, incoming: IO[bytes]) -> str | None:
        """Return the agent's version."""
        for line in incoming:
            if line.startswith(GREETING):
                return line.removeprefix(GREETING).decode(errors="replace").strip()[:80]
            self.noise = self.noise or line.decode(errors="replace").strip()
        return None

    def _receive(self) -> Message | None:
        self._silent_since = time.monotonic()
        message = self._channel.receive()
        self._silent_since = math.inf
        return message

    def _why_it_never_started(self) -> Message:
        if self._exit_status() == SSH_FAILED and not self._is_local:
            text = f"ssh failed ({self._last_words()}); it must work without a prompt"
            return {"cause": "ssh", "text": text}
        text = (
            f"{sys.executable} cannot start Roundel {__version__} there ({self._last_words()}); "
            "install it at the same path on every host"
        )
        return {"cause": "start", "text": text}

    def _exit_status(self) -> int | None:
        """None if it runs on although no more messages can be read from it."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(SECONDS_TO_EXIT)
        return None

    def _last_words(self) -> str:
        if (status := self._exit_status()) is None:
            return "something besides Roundel writes to it, such as a job of the login's files"
        lines = self.complaints().splitlines() or self.noise.splitlines()
        return lines[-1].strip() if lines else f"status {status}"


def _startup_script(module: str) -> str:
    variables = {k: v for k, v in os.environ.items() if STARTUP_VARIABLES.fullmatch(k)}
    exports = "".join(f"export {k}={shlex.quote(v)}\n" for k, v in variables.items())
    if search := os.environ.get("PYTHONPATH"):
        folders = os.pathsep.join(map(os.path.abspath, search.split(os.pathsep)))
        exports += f"export PYTHONPATH={shlex.quote(folders)}\n"
    # `python -m` imports from the current folder, where a user's file may shadow a module.
    return f"{exports}cd /\nexec {shlex.quote(sys.executable)} -m {module}\n"

"""Asks the user's script, once a second, which hosts the job may use."""

import os
import threading
from collections.abc import Callable

from roundel_launcher.agent import processes
from roundel_launcher.agent.relay import Relay
from roundel_launcher.common import hosts
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.signals import describe_exit
from roundel_launcher.common.text import MAX_FILE_BYTES

POLL_SECONDS = 1.0
SCRIPT_TIMEOUT = 30.0


def parse(output: bytes, default_slots: int) -> hosts.Slots:
    """Unlike in a host file, a host that is listed twice counts once."""
    text = "\n".join(output.decode("utf-8-sig", errors="replace").splitlines())
    return dict(hosts.parse_lines(text, "its output", default_slots))


class Discovery:
    """From a thread, it calls `on_hosts` when they change, and `warn` once for each problem."""

    def __init__(
        self,
        script: str,
        default_slots: int,
        on_hosts: Callable[[hosts.Slots], None],
        warn: Callable[[str], None],
        timeout: float = SCRIPT_TIMEOUT,
    ) -> None:
        self._script = script
        self._default_slots = default_slots
        self._on_hosts = on_hosts
        self._warn = warn
        self._timeout = timeout
        self._is_stopped = threading.Event()
        self._is_run_over = threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)

    def __enter__(self) -> "Discovery":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopped.set()
        self._is_run_over.set()
        self._thread.join(POLL_SECONDS)

    def _poll(self) -> None:
        known, warned = None, set()
        while not self._is_stopped.is_set():
            try:
                slots = parse(self._run(), self._default_slots)
            except (LaunchError, OSError) as error:
                # The script's own message may hold the time, and so differ on every run.
                if (kind := str(error).partition(":")[0]) not in warned:
                    warned.add(kind)
                    self._warn(f"the discovery script is ignored until it works: {error}")
            else:
                warned.clear()
                if slots != known:
                    self._on_hosts(known := slots)
            self._is_stopped.wait(POLL_SECONDS)

    def _run(self) -> bytes:
        codes: list[int] = []
        output = {"stdout": bytearray(), "stderr": bytearray()}
        self._is_run_over = is_over = threading.Event()

        def keep(stream: str) -> Callable[[bytes], None]:
            def sink(data: bytes) -> None:
                if len(output[stream]) <= MAX_FILE_BYTES:
                    output[stream] += data
                if len(output["stdout"]) > MAX_FILE_BYTES:
                    is_over.set()

            return sink

        def on_exit(code: int) -> None:
            codes.append(code)
            is_over.set()

        command = ["/bin/sh", "-c", self._script]
        child, relay = processes.Child(command, os.environ), Relay()
        for stream, pipe in child.output.items():
            relay.add(pipe, keep(stream))
        child.watch(on_exit)
        if not self._is_stopped.is_set():
            is_over.wait(self._timeout)
        has_exited = bool(codes)
        child.reap()
        relay.finish()
        if len(output["stdout"]) > MAX_FILE_BYTES:
            raise LaunchError(f"it printed more than {MAX_FILE_BYTES >> 20} MiB")
        if not has_exited:
            raise LaunchError(f"it did not end within {self._timeout:g} s")
        if codes[0]:
            last_line = output["stderr"].decode(errors="replace").strip().splitlines()[-1:]
            raise LaunchError(": ".join([f"it {describe_exit(codes[0])}", *last_line]))
        return bytes(output["stdout"])

"""An agent in a process of its own, which talks to the driver over standard input and output.

If the input closes or falls silent, it gives its workers time to save, and then kills them.
"""

import contextlib
import os
import queue
import signal
import threading
import time

from roundel import __version__
from roundel_launcher.agent import messages as m
from roundel_launcher.agent.agent import Agent
from roundel_launcher.agent.elastic import ElasticSupervisor
from roundel_launcher.agent.stream import GREETING, MessageStream
from roundel_launcher.agent.supervisor import CLEANUP_SECONDS
from roundel_launcher.common import dumps, signals
from roundel_launcher.common.clock import TICK, Clock, grace_period, heartbeat_timeout

# Without a driver, workers that may be saving are killed once they have been idle for this long.
IDLE_SECONDS = 5.0
# A scheduler that signals every process may reach the ssh session this much before the agent.
SIGNAL_DELAY_SECONDS = 0.25


class StandaloneAgent(Agent):
    def __init__(self) -> None:
        self._stream = MessageStream(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
        super().__init__(self._stream.receive, self._send_with_dumps)
        # From here on, standard input is a pipe that carries the driver's `Input` to rank 0.
        reader, self._input_pipe = os.pipe()
        os.dup2(reader, 0)
        os.dup2(2, 1)
        os.close(reader)
        self._input: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._has_heard = threading.Event()
        self._is_suspended = False
        # Set once the job is ending in a way that gives the workers time to save. A signal handler
        # sets it, so it cannot be an Event, which has a lock.
        self._may_be_saving = False
        self._failed_workers: set[int] = set()
        self._is_busy = threading.Event()
        self._wants_dumps = False
        self._sent_dumps: dict[str, int] = {}
        self._stream.write(b"\n" + GREETING + __version__.encode() + b"\n")

    def _supervise(self) -> None:
        for task in (self._feed_input, self._watch_heartbeats):
            threading.Thread(target=task, daemon=True).start()
        with signals.caught(signals.TERMINATION, lambda number: self._post(m.Signalled(number))):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.PREEMPTION)
            super()._supervise()

    def _post(self, event: m.Message) -> None:
        """Also tracks what decides how the workers end if the driver is lost."""
        match event:
            case m.Busy():
                self._is_busy.set()
            case m.Failed():
                self._failed_workers.add(event.worker)
            case m.Initialized() | m.Exited():
                self._failed_workers.discard(event.worker)
            case m.Signalled(number) if number in signals.PREEMPTION:
                self._may_be_saving = True
        super()._post(event)

    def _handle(self, message: m.Message) -> None:
        self._has_heard.set()
        match message:
            case m.Input(data):
                self._input.put(data)
                return
            case m.Suspend() | m.Resume():
                self._is_suspended = isinstance(message, m.Suspend)
            case m.WatchActivity() | m.SendSignal(is_preemption=True):
                self._may_be_saving = True
            case m.Finish(wants_dumps=True):
                self._wants_dumps = True
        super()._handle(message)

    def _send_with_dumps(self, message: m.Message) -> None:
        if isinstance(message, m.Done) and self._wants_dumps:
            self._send_dumps()
        self._stream.send(message)
        if isinstance(message, m.Exited) and message.code:  # The host may go before the job ends.
            self._send_dumps()

    def _send_dumps(self) -> None:
        for path in dumps.on_this_host():
            with contextlib.suppress(OSError):
                if self._sent_dumps.get(path.name) != (mtime := path.stat().st_mtime_ns):
                    self._sent_dumps[path.name] = mtime
                    self._stream.send(m.Dump(path.name, mtime, path.read_bytes()))

    def _feed_input(self) -> None:
        with contextlib.suppress(OSError), open(self._input_pipe, "wb") as pipe:
            while data := self._input.get():
                pipe.write(data)
                pipe.flush()
                self._stream.send(m.InputTaken())

    def _on_disconnect(self) -> None:
        time.sleep(SIGNAL_DELAY_SECONDS)
        if self._may_be_saving:
            self._wait_until_idle()
        self._abandon()

    def _watch_heartbeats(self) -> None:
        clock, timeout, last_heard = Clock(), heartbeat_timeout(), 0.0
        while clock.now() - last_heard < timeout:
            if self._has_heard.wait(TICK) or self._is_suspended:
                self._has_heard.clear()
                last_heard = clock.now()
        # A signal would end elastic workers before `abandon` has them write their last commit.
        if not isinstance(self._supervisor, ElasticSupervisor):
            if not (self._failed_workers or self._may_be_saving):
                # Nothing has told the workers yet that the job is over.
                self._supervisor.submit(m.SendSignal(signal.SIGTERM, is_preemption=True))
            self._wait_until_idle()
        self._abandon()

    def _wait_until_idle(self) -> None:
        self._supervisor.submit(m.WatchActivity())
        deadline = time.monotonic() + grace_period()
        while (left := deadline - time.monotonic()) > 0:
            self._is_busy.clear()
            if not self._is_busy.wait(min(left, IDLE_SECONDS)):
                return

    def _abandon(self) -> None:
        self._supervisor.abandon()
        time.sleep(CLEANUP_SECONDS + 1)
        os._exit(1)  # Output that nobody reads would block this process until TCP times out.


if __name__ == "__main__":
    StandaloneAgent().serve()

"""The connections to a job's agents, and the one queue in which their events arrive."""

import collections
import contextlib
import functools
import math
import os
import queue
import re
import signal
import threading
import time
from collections.abc import Callable, Mapping

from roundel_launcher import backends
from roundel_launcher.agent import messages as m
from roundel_launcher.agent.relay import Sink
from roundel_launcher.agent.stream import Outbox
from roundel_launcher.backends.base import BackendOptions, Channel
from roundel_launcher.backends.shell import CONNECTION_LOST
from roundel_launcher.common import dumps
from roundel_launcher.common.clock import TICK, Clock
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.hosts import Host

DEFAULT_START_TIMEOUT = 60.0
# How long a disconnected agent has to exit: while the job goes on, and at its end.
EXIT_TIMEOUT, FINAL_EXIT_TIMEOUT = 8.0, 1.0
# One piece is in flight at a time and fits into a pipe, so input never holds up a command.
INPUT_BYTES = 1 << 15

Inbox = queue.SimpleQueue[tuple["_Agent", m.Message] | Callable[[], None]]


class _Agent:
    def __init__(self, host: Host, channel: Channel, deadline: float) -> None:
        self.host = host
        self.channel = channel
        self.outbox = Outbox(channel.send)
        # Where the reply to each open request goes, the oldest first.
        self.reply_to: collections.deque[Inbox] = collections.deque()
        self.end: m.Disconnected | None = None
        self.sinks: dict[tuple[int | None, str], Sink] = {}
        self.wants_input = threading.Semaphore()
        # By the pool's clock: when its first reply is due, and when it last sent anything.
        self.deadline = deadline
        self.last_heard = 0.0
        # Whether it has sent anything since the last check, and whether its output is printing.
        self.has_sent = self.is_printing = False


class AgentPool:
    """Only `ask` and `post` may be called from other threads than the driver's.

    `open_sink` takes a worker, or None for mpirun, and the name of a stream.
    """

    def __init__(
        self, options: BackendOptions, open_sink: Callable[[int | None, str], Sink]
    ) -> None:
        # The hosts that have been sent their `WorkerSpec`, and are still connected.
        self.running: set[Host] = set()
        # Why some host's dumps could not be written here.
        self.dump_problem = ""
        # --start-timeout is meant for hosts that may be unreachable, which a thread cannot be.
        self.start_timeout = DEFAULT_START_TIMEOUT if options.in_process else start_timeout()
        self._options = options
        self._open_sink = open_sink
        self._agents: dict[Host, _Agent] = {}
        self._closing: set[Channel] = set()
        self._events: Inbox = queue.SimpleQueue()
        self._reply_lock = threading.Lock()
        self._clock = Clock()

    def __enter__(self) -> "AgentPool":
        return self

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + FINAL_EXIT_TIMEOUT
        for host in list(self._agents):
            self.disconnect(host)
        for channel in list(self._closing):
            channel.kill(max(0, deadline - time.monotonic()))

    def connect(self, host: Host) -> None:
        """Start the host's agent. Messages may be sent to it at once."""
        backend = backends.backend_for(host)
        try:
            channel = backend.start(host, self._options)
        except OSError as error:
            raise LaunchError(f"cannot start {backend.name} for {host}: {error.strerror}") from None
        agent = self._agents[host] = _Agent(host, channel, self._clock.now() + self.start_timeout)
        _in_background(channel.serve, functools.partial(self._deliver, agent))

    def disconnect(self, host: Host, exit_timeout: float = EXIT_TIMEOUT) -> None:
        """The agent ends its workers, and no more of its events are returned."""
        if agent := self._agents.pop(host, None):
            self.running.discard(host)
            self._closing.add(agent.channel)
            agent.outbox.close(0)
            _in_background(agent.channel.close)
            _in_background(self._reap, agent.channel, exit_timeout)

    def disconnect_idle(self) -> None:
        for host in self._agents.keys() - self.running:
            self.disconnect(host)

    def start(self, host: Host, spec: m.WorkerSpec) -> None:
        if agent := self._agents.get(host):
            agent.outbox.post(spec)
            agent.last_heard = self._clock.now()
            self.running.add(host)

    def send(self, host: Host, message: m.Message) -> None:
        """It never blocks. The reply to a request comes back as an event."""
        if agent := self._agents.get(host):
            self._send(agent, message, self._events)

    def broadcast(self, command: m.Message) -> None:
        for host in self.running:
            self.send(host, command)

    def ask(self, requests: Mapping[Host, m.Request], timeout: float) -> dict[Host, m.Message]:
        """Wait for each host's reply. A host that gives none is `Disconnected` in the result."""
        inbox: Inbox = queue.SimpleQueue()
        agents = [agent for host in requests if (agent := self._agents.get(host))]
        for agent in agents:
            self._send(agent, requests[agent.host], inbox)
        replies, deadline = {}, time.monotonic() + timeout
        with contextlib.suppress(queue.Empty):
            for _ in agents:
                item = inbox.get(timeout=max(0, deadline - time.monotonic()))
                assert isinstance(item, tuple)
                replies[item[0].host] = item[1]
        return {host: replies.get(host) or _no_answer(timeout) for host in requests}

    def post(self, callback: Callable[[], None]) -> None:
        """Have `next_event` call it. Safe in a signal handler."""
        self._events.put(callback)

    def has_events(self) -> bool:
        return not self._events.empty()

    def next_event(self, heartbeat_timeout: float) -> tuple[Host, m.Message] | None:
        """Wait one tick for an event. A host that has been silent for too long is disconnected."""
        if timed_out := self._find_timeout(heartbeat_timeout):
            self.disconnect(timed_out[0], exit_timeout=0)
            return timed_out
        try:
            item = self._events.get(timeout=TICK)
        except queue.Empty:
            return None
        if callable(item):
            item()
            return None
        agent, event = item
        if self._agents.get(agent.host) is not agent:
            return None
        if isinstance(event, m.Done | m.Disconnected):
            self.disconnect(agent.host)
        return agent.host, event

    def forward_input(self, host: Host) -> None:
        """Send the launcher's standard input to that host, which must have been started."""
        if not self._options.in_process and (agent := self._agents.get(host)):
            signal.signal(signal.SIGTTIN, signal.SIG_IGN)
            _in_background(_send_input, agent)

    def _send(self, agent: _Agent, message: m.Message, reply_to: Inbox) -> None:
        with self._reply_lock:
            if isinstance(message, m.Request):
                if agent.end:
                    reply_to.put((agent, agent.end))
                agent.reply_to.append(reply_to)
            agent.outbox.post(message)

    def _deliver(self, agent: _Agent, message: m.Message) -> None:
        """Runs on the channel's thread, so that slow output never stalls the driver."""
        agent.has_sent = True
        match message:
            case m.Heartbeat():
                pass
            case m.Output(worker, "stdout" | "stderr" as stream, data):
                if (worker, stream) not in agent.sinks:
                    agent.sinks[worker, stream] = self._open_sink(worker, stream)
                agent.is_printing = True
                agent.sinks[worker, stream](data)
                agent.has_sent, agent.is_printing = True, False
            case m.InputTaken():
                agent.wants_input.release()
            case m.Dump(name, mtime_ns, data):
                try:
                    dumps.store(name, mtime_ns, data)
                except OSError as error:
                    self.dump_problem = f"{agent.host}'s dumps stay there: {error}"
            case m.Reply() if agent.reply_to:
                agent.deadline = math.inf
                agent.reply_to.popleft().put((agent, message))
            case m.Disconnected():
                for sink in list(agent.sinks.values()):
                    sink(b"")
                with self._reply_lock:
                    agent.end = message
                    for inbox in (*agent.reply_to, self._events):
                        inbox.put((agent, message))
            case _:
                self._events.put((agent, message))

    def _find_timeout(self, heartbeat_timeout: float) -> tuple[Host, m.Disconnected] | None:
        now = self._clock.now()
        for host, agent in self._agents.items():
            # While its output is being written, its heartbeats go unread.
            if agent.has_sent or agent.is_printing:
                agent.has_sent, agent.last_heard = False, now
            if now > agent.deadline:
                return host, _no_answer(self.start_timeout)
            if host in self.running and now - agent.last_heard > heartbeat_timeout:
                text = f"it gave no answer for {heartbeat_timeout:g} s, and ends its ranks itself"
                return host, m.Disconnected(f"{text} if it can", CONNECTION_LOST, "timeout")
        return None

    def _reap(self, channel: Channel, timeout: float) -> None:
        channel.kill(timeout)
        self._closing.discard(channel)


def start_timeout() -> float:
    """How long a host may take to answer. Only a value that the user has set counts."""
    own = os.environ.get("ROUNDEL_START_TIMEOUT", "").lower().strip().removesuffix("s")
    horovods = re.match(r"\s*[0-9]+(\.[0-9]+)?", os.environ.get("HOROVOD_START_TIMEOUT", ""))
    return float(own or (horovods[0] if horovods else 0)) or DEFAULT_START_TIMEOUT


def _no_answer(timeout: float) -> m.Disconnected:
    return m.Disconnected(f"no answer in {timeout:g} s (--start-timeout)", 2, "timeout")


def _in_background(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _send_input(agent: _Agent) -> None:
    while agent.wants_input.acquire():
        agent.outbox.post(m.Input(data := _read_input()))
        if not data:
            return


def _read_input() -> bytes:
    while True:
        try:
            return os.read(0, INPUT_BYTES)
        except OSError:
            if not os.isatty(0):
                return b""
            time.sleep(0.5)  # A job in the background may not read its terminal.

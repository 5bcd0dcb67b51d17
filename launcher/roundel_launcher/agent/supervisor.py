"""Starts and watches the processes of one host. It tells what happens, and decides nothing.

events  started, hello, failed, lost, note, stopped, exited, busy, suspended, problem
        and under MPI: stubs killed, starter exited
orders  signal, watch, announce, absent, suspend, resume, finish
        and under MPI: release
"""

import contextlib
import dataclasses
import functools
import math
import os
import queue
import selectors
import signal
import subprocess
from collections.abc import Callable

from roundel_launcher.agent import processes
from roundel_launcher.agent import workers as ranks
from roundel_launcher.agent.activity import Activity
from roundel_launcher.agent.mpi_ranks import RankSpec, Stubs
from roundel_launcher.agent.mpirun import OpenMpi
from roundel_launcher.agent.processes import Child
from roundel_launcher.agent.relay import Relay
from roundel_launcher.agent.server import Packet, RankLine
from roundel_launcher.agent.workers import Rank
from roundel_launcher.common.channel import Message
from roundel_launcher.common.clock import TICK, Clock
from roundel_launcher.common.errors import Share
from roundel_launcher.common.signals import PREEMPTION
from roundel_launcher.driver.output import SinkOpener


class Supervisor:
    """`tell` takes an event's kind and fields, and must not block."""

    def __init__(self, share: Share, open_sink: SinkOpener, tell: Callable[..., None]) -> None:
        self._line = RankLine()
        variables = share.environment | {"ROUNDEL_LAUNCHER": self._line.name}
        self._share = dataclasses.replace(share, environment=variables)
        self._open_sink = open_sink
        self._tell = tell
        self._relay = Relay()
        self._clock = Clock()
        self._selector = selectors.DefaultSelector()
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._alarm, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._children: list[Child] = []
        self._stubs: Stubs | None = None
        self._ranks: dict[int, Rank] = {}
        self._activity: Activity | None = None
        self._starter: Child | None = None
        self._oom_kills = processes.oom_kills()
        # The last signal for all ranks, which one that MPI starts late gets too.
        self._standing_signal: int | None = None
        self._finish_by = math.inf

    def obey(self, order: Message) -> None:
        """Any thread may call this."""
        self._later(self._carry_out, order)

    def run(self) -> None:
        """Return after the order to finish, once the processes are gone and their output is out."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._relay.finish)
            cleanup.callback(self._sweep)
            try:
                self._start()
            except OSError as error:
                self._tell_failure_to_start(error)
            self._relay.start()
            self._selector.register(self._alarm, selectors.EVENT_READ)
            self._selector.register(self._line, selectors.EVENT_READ)
            while not self._is_finished():
                self._step()

    def _start(self) -> None:
        share = self._share
        if share.starter is None:
            own = {n: share.environment | {"ROUNDEL_RANK": str(n)} for n in share.ranks}
            self._start_ranks([RankSpec(n, own[n], [], {}) for n in share.ranks])
            return
        self._stubs = Stubs(share)
        self._selector.register(self._stubs, selectors.EVENT_READ)
        starter = Child(
            share.starter,
            self._stubs.starter_environment,
            # At SIGTERM Open MPI would end the job, whereas Hydra only passes it on to the stubs.
            blocked=PREEMPTION if share.mpi == OpenMpi.name else (),
            folders=self._stubs.folders,
        )
        self._adopt(starter, None, self._on_starter_exit)
        self._starter = starter

    def _tell_failure_to_start(self, error: OSError) -> None:
        text = f"cannot start {self._share.command[0]!r}: {error}"
        self._tell("problem", text=text, status=126)

    def _start_ranks(self, specs: list[RankSpec]) -> None:
        """All at once, since each keeper takes a moment to start."""
        share, children = self._share, {}
        own = {"ROUNDEL_LAUNCHER": self._line.name}
        for spec in specs:
            children[spec.rank] = Child(
                share.command,
                spec.environment | own | share.seat_of(spec.rank),
                stdin=None if spec.rank == 0 else subprocess.DEVNULL,
                cpus=spec.cpus,
                descriptors=spec.descriptors,
            )
            for descriptor in spec.descriptors.values():
                os.close(descriptor)
        for number, child in children.items():
            self._enrol(number, child)

    def _spawn(self, number: int, variables: dict[str, str], stdin: int | None) -> Rank:
        return self._enrol(number, Child(self._share.command, variables, stdin=stdin))

    def _adopt(self, child: Child, number: int | None, on_exit: Callable[[int], None]) -> None:
        child.watch(functools.partial(self._later, on_exit))
        self._children.append(child)
        for stream, pipe in child.output.items():
            self._relay.add(pipe, self._open_sink(number, stream))

    def _enrol(self, number: int, child: Child) -> Rank:
        rank = self._ranks[number] = Rank(number, child.pid, child.keeper)
        self._adopt(child, number, functools.partial(setattr, rank, "exit_code"))
        self._tell("started", rank=number, pid=rank.pid)
        if self._standing_signal:
            ranks.signal_everything([rank], self._standing_signal)
        return rank

    def _later(self, action: Callable[..., None], argument: object) -> None:
        self._tasks.put(functools.partial(action, argument))
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b".")

    def _step(self) -> None:
        self._selector.select(TICK)
        with contextlib.suppress(BlockingIOError):
            os.read(self._alarm, 1 << 16)
        tasks = [self._tasks.get() for _ in range(self._tasks.qsize())]
        # In this order, a rank's last words are told before its end, and a signal finds its target.
        if self._stubs:
            self._serve_stubs(self._stubs)
        for packet in self._line.receive():
            self._pass_on(packet)
        for task in tasks:
            task()
        for rank in self._ranks.values():
            if not rank.has_ended:
                self._inspect(rank)
        running = (rank for rank in self._ranks.values() if not rank.has_ended)
        waiting = self._line.waiting_in_init()
        if self._activity and self._activity.has_seen_work(running, waiting, self._clock.now()):
            self._tell("busy")

    def _serve_stubs(self, stubs: Stubs) -> None:
        specs = list(stubs.receive())
        if self._finish_by < math.inf:
            for spec in specs:
                stubs.release(spec.rank)
            return
        try:
            self._start_ranks(specs)
        except OSError as error:
            self._tell_failure_to_start(error)
        if stubs.killed:
            for rank in self._ranks.values():
                rank.is_swept |= rank.exit_code is None and not rank.has_ended
            stubs.killed.clear()
            self._tell("stubs killed")

    def _pass_on(self, packet: Packet) -> None:
        if rank := self._sender_of(packet):
            if packet.kind == "hello":
                rank.speaker = packet.sender
            fields = {"numbers": packet.numbers, "text": packet.text, "failure": packet.failure}
            self._tell(packet.kind, rank=rank.number, **fields)

    def _sender_of(self, packet: Packet) -> Rank | None:
        by_pid = {pid: rank for rank in self._held() for pid in (rank.pid, rank.keeper)}
        relatives = (by_pid[pid] for pid in processes.lineage(packet.sender) if pid in by_pid)
        # Of a rank's child that is gone already, only its own word is left.
        return next(relatives, None) or self._ranks.get(packet.numbers[0])

    def _inspect(self, rank: Rank) -> None:
        speaker = rank.live_speaker()
        # A scheduler's signal may have killed only the script around a rank that is still saving.
        if rank.exit_code is not None and not (speaker and -rank.exit_code in PREEMPTION):
            self._tell_exit(rank)
        elif speaker and speaker.is_stopped != rank.is_stopped:
            rank.is_stopped = speaker.is_stopped
            self._tell("stopped", rank=rank.number, is_stopped=rank.is_stopped)

    def _tell_exit(self, rank: Rank) -> None:
        rank.has_ended = True
        is_oom = False
        if rank.exit_code in (-signal.SIGKILL, 128 + signal.SIGKILL):
            is_oom = processes.oom_kills() > self._oom_kills
            self._oom_kills += is_oom
        code = rank.exit_code
        self._tell("exited", rank=rank.number, code=code, is_oom=is_oom, is_swept=rank.is_swept)

    def _on_starter_exit(self, code: int) -> None:
        if self._starter is None:
            return  # The order to finish has killed it.
        self._starter = None
        for rank in self._ranks.values():  # Those that ended before it are told of first.
            if rank.exit_code is not None and not rank.has_ended:
                self._inspect(rank)
        self._tell("starter exited", code=code)

    def _carry_out(self, order: Message) -> None:
        match order:
            case {"kind": "signal", "number": number, "spares_helpers": spares_helpers}:
                self._standing_signal = number
                send = ranks.signal_speakers if spares_helpers else ranks.signal_everything
                send(self._held(), number)
                ranks.signal_everything(self._held(), signal.SIGCONT)
            case {"kind": "announce", "rank": rank, "pid": pid, "text": text}:
                self._line.announce_end(rank, pid, text)
            case {"kind": "absent", "size": size, "rank": rank, "text": text}:
                self._line.announce_absence(size, rank, text)
            case {"kind": "watch"}:
                self._activity = self._activity or Activity()
            case {"kind": "release", "rank": number} if number in self._ranks:
                self._release(self._ranks[number])
            case {"kind": "suspend"}:
                self._standing_signal = signal.SIGSTOP
                ranks.signal_everything(self._held(), signal.SIGSTOP)
                self._tell("suspended")
            case {"kind": "resume"}:
                self._standing_signal = None
                ranks.signal_everything(self._held(), signal.SIGCONT)
            case {"kind": "finish", "patience": patience}:
                self._finish(patience)

    def _held(self) -> list[Rank]:
        return list(self._ranks.values())

    def _release(self, rank: Rank) -> None:
        if self._stubs:
            if self._share.mpi != OpenMpi.name:  # Hydra waits until nothing holds a rank's socket.
                ranks.signal_everything([rank], signal.SIGKILL)
            self._stubs.release(rank.number)

    def _finish(self, patience: float) -> None:
        """Kill what is left, and give MPI's launcher that long to have its say."""
        self._finish_by = min(self._finish_by, self._clock.now() + patience)
        self._standing_signal = signal.SIGKILL
        ranks.signal_everything(self._held(), signal.SIGKILL)
        if self._stubs and self._starter:
            for number in self._ranks:
                self._stubs.release(number)
            if len(self._ranks) < len(self._share.ranks):
                self._starter.kill()
                self._starter = None

    def _is_finished(self) -> bool:
        is_overdue = self._clock.now() > self._finish_by
        return is_overdue or (self._finish_by < math.inf and self._starter is None)

    def _sweep(self) -> None:
        for child in self._children:
            child.kill()
        for child in self._children:
            child.reap()
        if self._stubs:
            self._stubs.close()
        self._line.close()
        self._selector.close()

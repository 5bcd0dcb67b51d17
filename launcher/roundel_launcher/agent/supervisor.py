"""Starts and watches the workers of one host. It reports events, and the driver decides."""

import contextlib
import functools
import math
import os
import queue
import selectors
import signal
import subprocess
from collections.abc import Callable

from roundel_launcher.agent import messages as m
from roundel_launcher.agent.cgroups import oom_kills
from roundel_launcher.agent.mpirun import OpenMpi
from roundel_launcher.agent.processes import Child, ancestors
from roundel_launcher.agent.relay import Relay
from roundel_launcher.agent.server import AgentServer, Packet
from roundel_launcher.agent.stub_server import RankSetup, StubServer
from roundel_launcher.agent.workers import ActivityMonitor, Worker, signal_runtimes, signal_trees
from roundel_launcher.common.clock import TICK, Clock
from roundel_launcher.common.signals import PREEMPTION

CLEANUP_SECONDS = 3.0


class Supervisor:
    """`post` must not block. `send_output` may, which makes the workers wait for a slow reader."""

    def __init__(
        self,
        spec: m.WorkerSpec,
        post: Callable[[m.Message], None],
        send_output: Callable[[m.Output], None],
    ) -> None:
        self._server = AgentServer()
        spec.environment["ROUNDEL_LAUNCHER"] = self._server.name
        self._spec = spec
        self._post = post
        self._send_output = send_output
        self._relay = Relay()
        self._clock = Clock()
        self._selector = selectors.DefaultSelector()
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._wake_reader, self._wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._children: list[Child] = []
        self._workers: dict[int, Worker] = {}
        self._activity: ActivityMonitor | None = None
        self._stubs: StubServer | None = None
        self._mpirun: Child | None = None
        self._oom_kills = oom_kills()
        # The last signal for all workers. One that MPI starts late gets it too.
        self._last_signal: int | None = None
        self._finish_by = math.inf

    def submit(self, command: m.Message) -> None:
        """Any thread may call this."""
        self._call_soon(self._execute, command)

    def abandon(self) -> None:
        """End the workers of a job whose driver is gone."""
        self.submit(m.Finish(CLEANUP_SECONDS))

    def run(self) -> None:
        """Returns after `Finish`, once the processes are gone and their output has been sent."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._relay.finish)
            cleanup.callback(self._clean_up)
            try:
                self._start()
            except OSError as error:
                self._report_start_failure(error)
            self._selector.register(self._wake_reader, selectors.EVENT_READ)
            self._selector.register(self._server, selectors.EVENT_READ)
            while not self._is_finished():
                self._step()

    def _start(self) -> None:
        spec = self._spec
        if not spec.mpirun:
            self._start_ranks([RankSetup(rank, spec.environment, [], {}) for rank in spec.ranks])
            return
        self._stubs = StubServer(spec)
        self._selector.register(self._stubs, selectors.EVENT_READ)
        mpirun = Child(
            spec.mpirun,
            self._stubs.mpirun_environment,
            # At SIGTERM Open MPI would end the job, whereas Hydra only passes it on to the stubs.
            blocked=PREEMPTION if spec.mpi == OpenMpi.name else (),
            folders=self._stubs.folders,
        )
        self._watch(mpirun, None, self._on_mpirun_exit)
        self._mpirun = mpirun

    def _report_start_failure(self, error: OSError) -> None:
        self._post(m.HostError(f"cannot start {self._spec.command[0]!r}: {error}", 126))

    def _start_ranks(self, setups: list[RankSetup]) -> None:
        """Starts all before it waits for any, since each subreaper takes a moment."""
        spec, children = self._spec, {}
        for setup in setups:
            own = spec.rank_environments[spec.ranks.index(setup.rank)]
            children[setup.rank] = Child(
                spec.command,
                setup.environment | {"ROUNDEL_LAUNCHER": self._server.name} | own,
                stdin=None if setup.rank == 0 else subprocess.DEVNULL,
                cpus=setup.cpus,
                descriptors=setup.descriptors,
            )
            for descriptor in setup.descriptors.values():
                os.close(descriptor)
        for rank, child in children.items():
            self._add_worker(rank, child)

    def _watch(self, child: Child, number: int | None, on_exit: Callable[[int], None]) -> None:
        def send(stream: str, data: bytes) -> None:
            self._send_output(m.Output(number, stream, data))

        child.watch(functools.partial(self._call_soon, on_exit))
        self._children.append(child)
        for stream, pipe in child.output.items():
            self._relay.add(pipe, functools.partial(send, stream))

    def _add_worker(self, number: int, child: Child) -> Worker:
        worker = self._workers[number] = Worker(number, child)
        self._watch(child, number, functools.partial(setattr, worker, "exit_code"))
        self._post(m.Started(number, child.pid))
        if self._last_signal:
            signal_trees([worker], self._last_signal)
        return worker

    def _call_soon(self, action: Callable[..., None], argument: object) -> None:
        self._tasks.put(functools.partial(action, argument))
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_writer, b".")

    def _step(self) -> None:
        self._selector.select(TICK)
        with contextlib.suppress(BlockingIOError):
            os.read(self._wake_reader, 1 << 16)
        tasks = [self._tasks.get() for _ in range(self._tasks.qsize())]
        # The tasks run last, so that a signal finds a worker that has just started, and a worker's
        # error is reported before its exit.
        if self._stubs:
            self._serve_stubs(self._stubs)
        for packet in self._server.receive():
            self._on_packet(packet)
        for task in tasks:
            task()
        for worker in self._running():
            self._inspect(worker)
        in_init = self._server.waiting_in_init()
        if self._activity and self._activity.is_busy(self._running(), in_init, self._clock.now()):
            self._post(m.Busy())

    def _running(self) -> list[Worker]:
        return [worker for worker in self._workers.values() if not worker.has_ended]

    def _serve_stubs(self, stubs: StubServer) -> None:
        setups = list(stubs.receive())
        if self._finish_by < math.inf:
            for setup in setups:
                stubs.release(setup.rank)
            return
        try:
            self._start_ranks(setups)
        except OSError as error:
            self._report_start_failure(error)
        if stubs.has_lost_stub:
            stubs.has_lost_stub = False
            for worker in self._running():
                worker.is_aborted |= worker.exit_code is None
            self._post(m.StubsKilled())

    def _on_packet(self, packet: Packet) -> None:
        if worker := self._sender_of(packet):
            if packet.kind == "hello":
                worker.runtime_pid = packet.sender
            if event := packet.to_event(worker.number):
                self._post(event)

    def _sender_of(self, packet: Packet) -> Worker | None:
        workers = self._workers.values()
        by_pid = {pid: w for w in workers for pid in (w.child.pid, w.child.subreaper_pid)}
        owners = (by_pid[pid] for pid in ancestors(packet.sender) if pid in by_pid)
        # If the sender has exited already, only the rank in its packet identifies it.
        return next(owners, None) or self._workers.get(packet.numbers[0])

    def _inspect(self, worker: Worker) -> None:
        state, code = worker.runtime_state(), worker.exit_code
        # A scheduler's signal may have killed only the script around a rank that is still saving.
        if code is not None and not (state and -code in PREEMPTION):
            worker.has_ended = True
            was_killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL)
            is_oom = was_killed and oom_kills() > self._oom_kills
            self._oom_kills += is_oom
            self._post(m.Exited(worker.number, code, is_oom, worker.is_aborted))
        elif state and (state == "stopped") != worker.is_stopped:
            worker.is_stopped = not worker.is_stopped
            self._post(m.Stopped(worker.number, worker.is_stopped))

    def _on_mpirun_exit(self, code: int) -> None:
        if self._mpirun is None:
            return  # `Finish` has killed it.
        self._mpirun = None
        for worker in self._running():  # Workers that exited before it are reported first.
            if worker.exit_code is not None:
                self._inspect(worker)
        self._post(m.MpirunExited(code))

    def _execute(self, command: m.Message) -> None:
        workers = self._workers.values()
        match command:
            case m.SendSignal(number, is_preemption):
                self._last_signal = number
                (signal_runtimes if is_preemption else signal_trees)(workers, number)
                signal_trees(workers, signal.SIGCONT)
            case m.Notify(header, text, None):
                self._server.send(header, text)
            case m.WatchActivity():
                self._activity = self._activity or ActivityMonitor()
            case m.ReleaseStub(number) if self._stubs and number in self._workers:
                if self._spec.mpi != OpenMpi.name:  # Hydra waits until a rank's socket is closed.
                    signal_trees([self._workers[number]], signal.SIGKILL)
                self._stubs.release(number)
            case m.Suspend():
                self._last_signal = signal.SIGSTOP
                signal_trees(workers, signal.SIGSTOP)
                self._post(m.Suspended())
            case m.Resume():
                self._last_signal = None
                signal_trees(workers, signal.SIGCONT)
            case m.Finish(timeout):
                self._finish(timeout)

    def _finish(self, timeout: float) -> None:
        self._finish_by = min(self._finish_by, self._clock.now() + timeout)
        self._last_signal = signal.SIGKILL
        signal_trees(self._workers.values(), signal.SIGKILL)
        if self._stubs and self._mpirun:
            for number in self._workers:
                self._stubs.release(number)
            if len(self._workers) < len(self._spec.ranks):
                self._mpirun.kill()
                self._mpirun = None

    def _is_finished(self) -> bool:
        is_overdue = self._clock.now() > self._finish_by
        return is_overdue or (self._finish_by < math.inf and self._mpirun is None)

    def _clean_up(self) -> None:
        for child in self._children:
            child.kill()
        for child in self._children:
            child.reap()
        if self._stubs:
            self._stubs.close()
        self._server.close()
        self._selector.close()

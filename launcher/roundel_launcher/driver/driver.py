"""Runs a job, and decides when and how it ends.

By itself it runs one generation of ranks, which the first failure ends. `NoKillDriver` lets the
other ranks go on, and `ElasticDriver` adds further generations.

Under MPI, mpirun starts a *stub* in place of each rank, and sees a rank's exit only once the driver
*releases* its stub. `agent/stub_server.py` says why.
"""

import dataclasses
import enum
import functools
import math
import os
import shlex
import signal
import socket
from collections.abc import Callable

from roundel_launcher.agent import messages as m
from roundel_launcher.agent import mpirun
from roundel_launcher.agent.relay import Sink
from roundel_launcher.common import dumps, signals
from roundel_launcher.common.clock import Clock, grace_period, heartbeat_timeout
from roundel_launcher.common.hosts import Host
from roundel_launcher.common.lines import TerminalLines
from roundel_launcher.driver import startup, summary
from roundel_launcher.driver.output import Printer
from roundel_launcher.driver.pool import AgentPool
from roundel_launcher.driver.result import NodeFailure, RankResult, RunResult
from roundel_launcher.driver.spec import JobSpec

# All times are in seconds. After a failure, ranks get SIGTERM and then SIGKILL. Each comes once
# they have all been idle for this long, or else after the grace period.
SIGTERM_DELAY = 3.0
SIGKILL_DELAY = 3.0
# A rank that has called `init` gets an error when a peer fails, and may be saving to slow storage.
SIGTERM_DELAY_AFTER_INIT = 10.0
# MPI may notice a lost host this much sooner than the driver does.
HOST_LOSS_DELAY = 0.5
# For mpirun to exit, and for a host to answer, once the ranks are gone.
FINISH_TIMEOUT = 3.0
SUSPEND_TIMEOUT = 2.0
# A job that has run for this long prints its id. A quick command stays quiet.
ID_DELAY_ON_TERMINAL = 5.0
ID_DELAY_IN_LOG = 60.0


class Phase(enum.Enum):
    RUNNING = enum.auto()
    FAILING = enum.auto()  # The job is ending because of a failure.
    STOPPING = enum.auto()  # The job is ending because of a signal.
    FINISHING = enum.auto()  # The agents are killing what is left.


class Driver:
    def __init__(self, job: JobSpec, printer: Printer) -> None:
        self._job = job
        self._printer = printer
        self._pool = AgentPool(job.backend_options, self._open_sink)
        self._result = RunResult({})
        self._clock = Clock()
        self._grace = grace_period()
        self._heartbeat_timeout = heartbeat_timeout()
        self._phase = Phase.RUNNING
        # When each action is due. A change of phase cancels them all.
        self._timers: dict[Callable[[], None], float] = {}
        # An action that waits until the ranks are idle: (action, idle seconds, deadline).
        self._when_idle: tuple[Callable[[], None], float, float] | None = None
        # The signal that ends the job. Unless `_is_interrupted`, the driver chose it itself.
        self._stop_signal: int | None = None
        self._is_interrupted = False
        self._has_a_rank_ended = False
        self._is_abandoned = False
        # While the job is suspended, the hosts that have not confirmed it.
        self._suspending: set[Host] | None = None
        self._specs: dict[Host, m.WorkerSpec] = {}
        self._mpi_nodes: list[mpirun.Node] = []
        self._has_mpi_quit = False
        # Set once the driver ends the job itself, since mpirun would only repeat the summary.
        self._is_mpirun_muted = False

    def run(self) -> int:
        """Returns the job's exit status, once every host is done."""
        with self._pool as pool:
            self._prepare()
            self._printer.on_error = lambda: pool.post(self._on_output_failure)
            delay = ID_DELAY_ON_TERMINAL if os.isatty(2) else ID_DELAY_IN_LOG
            self._schedule(self._print_id, delay)
            numbers = signals.TERMINATION | signals.JOB_CONTROL
            with signals.caught(numbers, lambda number: pool.post(lambda: self._on_signal(number))):
                self._start()
                while self._is_active() and not self._is_abandoned:
                    if event := pool.next_event(self._heartbeat_timeout):
                        self._handle(*event)
                    now = self._clock.now()
                    if due := [action for action, time in self._timers.items() if time <= now]:
                        del self._timers[due[0]]
                        due[0]()
            return self._conclude()

    def _prepare(self) -> None:
        self._specs, self._mpi_nodes = startup.prepare(self._job, self._pool)
        self._result = RunResult(
            {rank: self._name(host) for host, spec in self._specs.items() for rank in spec.ranks}
        )

    def _start(self) -> None:
        """Under MPI, the other hosts start when mpirun prints the commands for their daemons."""
        hosts = list(self._specs)
        for host in hosts[:1] if self._mpi_nodes else hosts:
            self._pool.start(host, self._specs[host])
        self._pool.forward_input(hosts[0])

    def _start_daemon(self, daemon: mpirun.Daemon) -> None:
        host, spec = list(self._specs.items())[daemon.node]
        if host not in self._pool.running:
            self._pool.start(host, dataclasses.replace(spec, mpirun=daemon.command))

    def _is_active(self) -> bool:
        return bool(self._pool.running)

    def _name(self, host: Host) -> str:
        return socket.gethostname() if self._job.backend_options.in_process else str(host)

    def _open_sink(self, worker: int | None, stream: str) -> Sink:
        show, mpi = self._printer.open(worker, stream), self._job.mpi
        lines = TerminalLines(keeps_states=True)

        def filter_mpirun(data: bytes) -> None:
            for line in lines.add(data or b"\n" * bool(lines.unfinished)):
                if mpi and (daemon := mpi.daemon(self._mpi_nodes, os.fsdecode(line))):
                    self._pool.post(functools.partial(self._start_daemon, daemon))
                elif not self._is_mpirun_muted and not mpirun.is_noise(line):
                    show(mpirun.with_real_names(line, list(map(str, self._specs))) + b"\n")

        return filter_mpirun if worker is None else show

    def _print_id(self) -> None:
        job = os.environ["ROUNDEL_JOB"]
        line = f"this is job {job}; `roundel status {job}` shows what its ranks are doing"
        self._printer.log([line], timeout=0)

    def _handle(self, host: Host, event: m.Message) -> None:
        match event:
            case m.Signalled(number):
                self._on_signal(number, is_from_agent=True)
            case m.Suspended() if self._suspending is not None:
                self._suspending.discard(host)
                if not self._suspending:
                    self._schedule(self._stop_self, 0)
            case m.HostError(text, status):
                self._on_node_failure(host, text, status, isinstance(event, m.Disconnected))
            case m.Busy() if self._when_idle:
                action, seconds, latest = self._when_idle
                if action in self._timers:
                    self._timers[action] = min(self._clock.now() + seconds, latest)
            case m.StubsKilled():
                self._on_mpi_quit()
                self._fail()
                self._schedule(self._terminate_for_mpi, HOST_LOSS_DELAY)
            case m.MpirunExited(code):
                self._on_mpirun_exit(host, code)
            case m.WorkerEvent(worker) if self._phase is not Phase.FINISHING:
                self._result.record(event, self._clock.now())
                if isinstance(event, m.Exited):
                    self._on_exit(self._result.ranks[worker])
        if isinstance(event, m.Exited | m.Stopped | m.PeerLost | m.MpirunExited | m.HostError):
            self._finish_if_over()

    def _on_exit(self, rank: RankResult) -> None:
        self._announce_exit(rank)
        self._announce_absence(rank, rank.exit_text())
        if rank.code != 0:
            self._on_rank_failure(rank)
        elif self._phase is Phase.RUNNING:
            self._schedule(lambda: self._release_stub(rank), SIGTERM_DELAY)

    def _on_rank_failure(self, rank: RankResult) -> None:
        self._fail()

    def _announce_absence(self, rank: RankResult, reason: str) -> None:
        """Ranks that wait for it in `init`, now or later, get an error."""
        if not self._has_a_rank_ended:
            self._has_a_rank_ended = True
            header = f"absent {len(self._result.ranks)} {rank.rank}"
            self._pool.broadcast(m.Notify(header, f"{rank} {reason}"))

    def _announce_exit(self, rank: RankResult) -> None:
        if rank.code and rank.runtime_rank is not None:
            header = f"ended {rank.runtime_rank} {rank.pid}"
            self._pool.broadcast(m.Notify(header, rank.exit_text()))

    def _release_stub(self, rank: RankResult) -> None:
        """Show MPI the exit. If the rank skipped MPI_Init or MPI_Finalize, MPI ends the job."""
        if self._result.accusers() and self._clock.now() < rank.ended_at + self._grace:
            self._schedule(lambda: self._release_stub(rank), SIGTERM_DELAY)  # They may be saving.
            return
        rank.released_at = self._clock.now()
        self._pool.broadcast(m.ReleaseStub(rank.rank))

    def _terminate_for_mpi(self) -> None:
        """After MPI_Abort the ranks may spin in MPI for ever, so do not wait for them to idle."""
        if self._phase is not Phase.FINISHING and not self._result.lost_hosts():
            self._pool.broadcast(m.SendSignal(signal.SIGTERM))
            self._kill_soon()

    def _on_mpi_quit(self, is_deliberate: bool = True) -> None:
        self._has_mpi_quit = True
        if is_deliberate and self._phase is Phase.RUNNING:
            self._result.record_mpi_quit(self._clock.now())

    def _on_mpirun_exit(self, host: Host, code: int) -> None:
        self._on_mpi_quit(is_deliberate=code > 0)
        has_no_rank = all(rank.pid is None for rank in self._result.ranks.values())
        if not self._is_mpirun_muted and (code or has_no_rank):
            text = f"MPI's launcher {signals.describe_exit(code)}"
            self._on_node_failure(host, text, signals.shell_status(code), is_lost=False)

    def _on_node_failure(self, host: Host, text: str, status: int, is_lost: bool) -> None:
        failure = NodeFailure(self._name(host), text, status, self._clock.now(), is_lost)
        self._result.node_failures.append(failure)
        self._fail()

    def _finish_if_over(self) -> None:
        """The job is over when no rank is left, or only stopped ones that the others have lost."""
        running = self._result.running()
        if self._phase is Phase.STOPPING or self._has_mpi_quit or self._result.node_failures:
            running = [rank for rank in running if rank.pid is not None]
        if not running:
            self._finish()
        elif all(r.is_stopped for r in running) and self._result.accusers().keys() >= {*running}:
            self._schedule(self._finish, 0 if self._phase is Phase.FAILING else SIGTERM_DELAY)
        elif self._phase is Phase.RUNNING:
            self._timers.pop(self._finish, None)

    def _on_output_failure(self) -> None:
        """A closed pipe ends the job as it would `cat`. A full disk leaves it time to save."""
        if isinstance(self._printer.error, BrokenPipeError):
            self._on_signal(signal.SIGPIPE)
        elif self._phase is Phase.RUNNING:
            self._stop(signal.SIGTERM)

    def _on_signal(self, number: int, is_from_agent: bool = False) -> None:
        if number == signal.SIGTSTP:
            self._suspend()
        elif number == signal.SIGCONT:
            self._resume()
        elif not self._is_interrupted:
            self._is_interrupted = True
            self._stop(number)
        elif number == signal.SIGTERM and self._stop_signal == signal.SIGUSR1:
            self._pool.broadcast(m.SendSignal(number, is_preemption=True))
        elif number not in (*signals.PREEMPTION, signal.SIGPIPE) and not is_from_agent:
            self._finish()  # A second Ctrl-C. A scheduler's repeated signal changes nothing.

    def _stop(self, number: int) -> None:
        is_preemption = number in signals.PREEMPTION
        if self._phase is Phase.FINISHING:
            self._schedule(self._abandon, 2 * FINISH_TIMEOUT)
        elif self._phase is Phase.FAILING and not self._is_failure_due_to(number):
            if not is_preemption:  # Under preemption the ranks keep their time to save.
                self._terminate()
                self._kill_soon()
        else:
            self._enter(Phase.STOPPING)
            self._stop_signal = number
            passed_on = signal.SIGTERM if number == signal.SIGPIPE else number
            self._pool.broadcast(m.SendSignal(passed_on, is_preemption))
            self._schedule(self._finish, self._grace if is_preemption else SIGKILL_DELAY)
            self._finish_if_over()

    def _is_failure_due_to(self, number: int) -> bool:
        """A scheduler that signals every process may reach a rank before the launcher."""
        return self._terminate in self._timers and self._result.status() == 128 + number

    def _fail(self) -> None:
        if self._phase is Phase.RUNNING:
            self._enter(Phase.FAILING)
            has_survivor = any(rank.runtime_rank is not None for rank in self._result.running())
            seconds = SIGTERM_DELAY_AFTER_INIT if has_survivor else SIGTERM_DELAY
            self._schedule_when_idle(self._terminate, seconds)

    def _terminate(self) -> None:
        for rank in self._result.running():
            rank.was_signalled = True
        self._pool.broadcast(m.SendSignal(signal.SIGTERM))
        self._schedule_when_idle(self._finish, SIGKILL_DELAY)  # A handler may start to save now.

    def _kill_soon(self) -> None:
        """The ranks have had SIGTERM, and get SIGKILL soon however busy they are."""
        self._when_idle = None
        self._timers.pop(self._terminate, None)
        self._schedule(self._finish, SIGKILL_DELAY)

    def _finish(self) -> None:
        if self._phase is Phase.FINISHING:
            return
        is_success = self._has_succeeded()
        self._enter(Phase.FINISHING)
        self._is_mpirun_muted = not self._has_mpi_quit
        if not is_success:
            self._heartbeat_timeout = FINISH_TIMEOUT
        timeout = min(self._heartbeat_timeout, 4 * FINISH_TIMEOUT)
        self._pool.disconnect_idle()
        self._pool.broadcast(m.Finish(timeout, wants_dumps=not is_success))
        if self._is_interrupted:  # Otherwise output is awaited for as long as it flows.
            self._schedule(self._abandon, 2 * FINISH_TIMEOUT)

    def _has_succeeded(self) -> bool:
        return self._phase is Phase.RUNNING and not self._result.running()

    def _abandon(self) -> None:
        """Stop waiting for the hosts that have not sent `Done`."""
        self._is_abandoned = True

    def _suspend(self) -> None:
        if self._phase is Phase.RUNNING and self._suspending is None:
            self._suspending = set(self._pool.running)
            self._pool.broadcast(m.Suspend())
            # The command must have been sent before this process stops.
            self._schedule(self._stop_self, SUSPEND_TIMEOUT if self._suspending else 0)

    def _stop_self(self) -> None:
        os.kill(os.getpid(), signal.SIGSTOP)

    def _resume(self) -> None:
        if self._suspending is not None:
            self._suspending = None
            self._timers.pop(self._stop_self, None)
            self._pool.broadcast(m.Resume())

    def _enter(self, phase: Phase) -> None:
        self._resume()
        self._phase = phase
        self._timers.clear()
        self._when_idle = None

    def _schedule(self, action: Callable[[], None], seconds: float) -> None:
        time = self._clock.now() + seconds
        self._timers[action] = min(time, self._timers.get(action, math.inf))

    def _schedule_when_idle(self, action: Callable[[], None], seconds: float) -> None:
        longest = max(self._grace, SIGTERM_DELAY)
        self._when_idle = action, seconds, self._clock.now() + longest
        self._schedule(action, min(seconds, longest))
        self._pool.broadcast(m.WatchActivity())

    def _conclude(self) -> int:
        """Print the summary, what became of the output, and where the dumps are."""
        error, has_dumps = self._printer.error, bool(dumps.on_this_host())
        if has_dumps and not self._pool.dump_problem:
            self._result.notes.clear()  # They name each host's dump folder, and this one has all.
        status, lines = self._summarize()
        has_no_runtime = all(rank.runtime_rank is None for rank in self._result.ranks.values())
        if self._job.serves_torch_distributed and has_no_runtime and not status:
            lines.append("warning: --serve-torch-distributed had no effect: no rank used Roundel")
        if isinstance(error, BrokenPipeError):
            status = status or 128 + signal.SIGPIPE
        else:
            if error:
                lines.append(f"cannot write to standard output: {error.strerror}")
                status = 1 if self._stop_signal and not self._is_interrupted else status or 1
            if status and has_dumps:
                where = str(dumps.folder())
                report = f"roundel report {shlex.quote(where)}"
                lines.append(f"The flight recorder is in {where}; `{report}` explains it.")
            if status and self._pool.dump_problem:
                lines.append(self._pool.dump_problem)
        self._printer.log(lines, timeout=1 if self._is_interrupted else None)
        return status

    def _summarize(self) -> tuple[int, list[str]]:
        if (number := self._stop_signal) is None:
            status = self._result.status()
            return status, summary.of_failure(self._result) if status else []
        # After a failure of the output, the SIGTERM was the driver's own.
        if number in signals.PREEMPTION and self._is_interrupted:
            return 128 + number, summary.of_preemption(self._result, number, self._grace)
        return 128 + number, [] if number == signal.SIGPIPE else summary.of_notes(self._result)

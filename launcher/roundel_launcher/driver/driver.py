"""Decides when a job ends and how, on all its hosts together."""

import enum
import math
import os
import shlex
import signal
from collections.abc import Callable

from roundel_launcher.common import dumps, signals
from roundel_launcher.common.channel import Message
from roundel_launcher.common.clock import Clock, grace_period, longest_silence
from roundel_launcher.driver import summary
from roundel_launcher.driver.result import Fate, Fates, Mishap
from roundel_launcher.driver.stage import Stage

# After a failure, ranks get SIGTERM and then SIGKILL. Each comes once they have all been idle for
# this long, or else after the grace period.
SECONDS_BEFORE_SIGTERM = 3.0
SECONDS_BEFORE_SIGKILL = 3.0
# A rank that uses Roundel has been given an error, and may be saving to a store that is slow.
SECONDS_FOR_A_SURVIVOR = 10.0
# MPI may notice a lost host sooner than the launcher does.
SECONDS_TO_HEAR_OF_A_HOST = 0.5
# For MPI's launcher to exit, and for a host to answer, once the ranks are gone.
SECONDS_TO_FINISH = 3.0
SECONDS_TO_SUSPEND = 2.0
# A job that has run for this long says its id. A quick command stays quiet, above all in a script.
SECONDS_TO_ID_ON_A_TERMINAL = 5.0
SECONDS_TO_ID_IN_A_LOG = 60.0


class Phase(enum.Enum):
    RUNNING = enum.auto()
    FAILING = enum.auto()  # A failure has begun the end.
    STOPPING = enum.auto()  # A signal has.
    FINISHING = enum.auto()  # What is left is being killed.


class Conductor:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._fates = Fates(stage.places)
        self._clock = Clock()
        self._grace = grace_period()
        self._patience = longest_silence()
        self._phase = Phase.RUNNING
        # What is to be done when, unless the phase changes first.
        self._agenda: dict[Callable[[], None], float] = {}
        # The action that busy ranks put off: by how long each time, and until when at the latest.
        self._when_idle: tuple[Callable[[], None], float, float] | None = None
        # The signal that ends the job, and whether one came at all.
        self._stop_signal: int | None = None
        self._is_interrupted = False
        self._has_a_rank_ended = False
        self._has_mpi_quit = False
        self._is_abandoned = False
        self._unsuspended: set[str] | None = None
        # Why some host's dumps could not be written here.
        self._dump_problem = ""

    def run(self) -> int:
        """Return the job's exit status, once every host is done."""
        stage = self._stage
        stage.printer.on_error = lambda: stage.post("output failed")
        seconds = SECONDS_TO_ID_ON_A_TERMINAL if os.isatty(2) else SECONDS_TO_ID_IN_A_LOG
        self._plan(self._say_id, seconds)
        numbers = signals.ENDING | signals.JOB_CONTROL
        with signals.caught(numbers, lambda number: stage.post("signal", number=number)):
            stage.start()
            while stage.running and not self._is_abandoned:
                if event := stage.next_event(self._patience):
                    self._handle(event)
                now = self._clock.now()
                if due := [action for action, time in self._agenda.items() if time <= now]:
                    del self._agenda[due[0]]
                    due[0]()
        return self._conclude()

    def _say_id(self) -> None:
        job = os.environ["ROUNDEL_JOB"]
        line = f"this is job {job}; `roundel status {job}` shows what its ranks are doing"
        self._stage.say(summary.of_lines([line]), 0)

    def _handle(self, event: Message) -> None:
        match event["kind"]:
            case "signal":
                self._on_signal(event["number"], is_relayed="host" in event)
            case "output failed":
                self._on_output_failure()
            case "dump copy failed":
                self._dump_problem = event["text"]
            case "suspended" if self._unsuspended is not None:
                self._unsuspended.discard(event["host"])
                if not self._unsuspended:
                    self._plan(self._sleep, 0)
            case "problem" | "gone":
                self._on_mishap(event["host"], event["text"], event["status"], event["kind"])
            case "busy" if self._when_idle:
                action, seconds, latest = self._when_idle
                if action in self._agenda:
                    self._agenda[action] = min(self._clock.now() + seconds, latest)
            case "stubs killed":
                self._on_mpi_quit()
                self._fail()
                self._plan(self._obey_mpi, SECONDS_TO_HEAR_OF_A_HOST)
            case "starter exited":
                self._on_starter_exit(event["host"], event["code"])
            case _ if "rank" in event and self._phase is not Phase.FINISHING:
                self._fates.record(event, self._clock.now())
                if event["kind"] == "exited":
                    self._on_exit(self._fates.of[event["rank"]])
        if event["kind"] in ("exited", "stopped", "lost", "starter exited", "gone", "problem"):
            self._review()

    def _on_exit(self, fate: Fate) -> None:
        if fate.code and fate.own_rank is not None:
            self._stage.order("announce", rank=fate.own_rank, pid=fate.pid, text=fate.exit_text())
        if not self._has_a_rank_ended:
            self._has_a_rank_ended = True
            text = f"{fate} {fate.exit_text()}"
            self._stage.order("absent", size=len(self._fates.of), rank=fate.rank, text=text)
        if fate.code != 0:
            self._fail()
        elif self._phase is Phase.RUNNING:
            self._plan(lambda: self._release(fate), SECONDS_BEFORE_SIGTERM)

    def _release(self, fate: Fate) -> None:
        """If it skipped MPI_Init or MPI_Finalize, MPI ends the others when it hears of this."""
        if self._fates.witnesses() and self._clock.now() < fate.ended_at + self._grace:
            self._plan(lambda: self._release(fate), SECONDS_BEFORE_SIGTERM)  # They may be saving.
            return
        fate.released_at = self._clock.now()
        self._stage.order("release", rank=fate.rank)

    def _obey_mpi(self) -> None:
        """After MPI_Abort the ranks may spin in MPI for ever, which only looks like work."""
        if self._phase is not Phase.FINISHING and not self._fates.lost_hosts():
            self._stage.order("signal", number=signal.SIGTERM, spares_helpers=False)
            self._hurry()

    def _on_mpi_quit(self, is_by_choice: bool = True) -> None:
        self._has_mpi_quit = True
        if is_by_choice and self._phase is Phase.RUNNING:
            self._fates.record_mpi_quit(self._clock.now())

    def _on_starter_exit(self, host: str, code: int) -> None:
        self._on_mpi_quit(is_by_choice=code > 0)
        is_expected = self._phase is Phase.FINISHING and self._stage.is_mpi_muted
        has_no_rank = all(fate.pid is None for fate in self._fates.of.values())
        if not is_expected and (code or has_no_rank):
            text = f"MPI's launcher {signals.describe_exit(code)}"
            self._on_mishap(host, text, signals.shell_status(code), "starter exited")

    def _on_mishap(self, host: str, text: str, status: int, kind: str) -> None:
        self._fates.mishaps.append(Mishap(host, text, status, self._clock.now(), kind == "gone"))
        self._fail()

    def _review(self) -> None:
        """End a job in which nothing is left that could do any good."""
        running = self._fates.running()
        if self._phase is Phase.STOPPING or self._has_mpi_quit or self._fates.mishaps:
            running = [fate for fate in running if fate.pid is not None]
        if not running:
            self._finish()
        elif all(fate.is_stopped for fate in running) and self._are_all_blamed(running):
            self._plan(self._finish, 0 if self._phase is Phase.FAILING else SECONDS_BEFORE_SIGTERM)
        elif self._phase is Phase.RUNNING:
            self._agenda.pop(self._finish, None)

    def _are_all_blamed(self, fates: list[Fate]) -> bool:
        return self._fates.witnesses().keys() >= set(fates)

    def _on_output_failure(self) -> None:
        """The job ends as `cat` would, but a full disk under the log leaves it time to save."""
        if isinstance(self._stage.printer.error, BrokenPipeError):
            self._on_signal(signal.SIGPIPE, is_relayed=False)
        elif self._phase is Phase.RUNNING:
            self._stop(signal.SIGTERM)

    def _on_signal(self, number: int, is_relayed: bool) -> None:
        if number == signal.SIGTSTP:
            self._suspend()
        elif number == signal.SIGCONT:
            self._resume()
        elif not self._is_interrupted:
            self._is_interrupted = True
            self._stop(number)
        elif number == signal.SIGTERM and self._stop_signal == signal.SIGUSR1:
            self._stage.order("signal", number=number, spares_helpers=True)
        elif number not in (*signals.PREEMPTION, signal.SIGPIPE) and not is_relayed:
            self._finish()  # The user has lost patience. A scheduler only repeats itself.

    def _stop(self, number: int) -> None:
        if self._phase is Phase.FINISHING:
            self._plan(self._abandon, 2 * SECONDS_TO_FINISH)
            return
        if self._phase is Phase.FAILING and not self._is_failure_due_to(number):
            if number not in signals.PREEMPTION:  # Otherwise the ranks keep their time to save.
                self._terminate()
                self._hurry()
            return
        self._enter(Phase.STOPPING)
        self._stop_signal = number
        is_preempted = number in signals.PREEMPTION
        passed_on = signal.SIGTERM if number == signal.SIGPIPE else number
        self._stage.order("signal", number=passed_on, spares_helpers=is_preempted)
        self._plan(self._finish, self._grace if is_preempted else SECONDS_BEFORE_SIGKILL)
        self._review()

    def _is_failure_due_to(self, number: int) -> bool:
        """A scheduler that signals every process may reach a rank before the launcher."""
        return self._terminate in self._agenda and self._fates.status() == 128 + number

    def _fail(self) -> None:
        if self._phase is Phase.RUNNING:
            self._enter(Phase.FAILING)
            has_survivor = any(fate.own_rank is not None for fate in self._fates.running())
            seconds = SECONDS_FOR_A_SURVIVOR if has_survivor else SECONDS_BEFORE_SIGTERM
            self._plan_when_idle(self._terminate, seconds)

    def _terminate(self) -> None:
        for fate in self._fates.running():
            fate.was_signalled = True
        self._stage.order("signal", number=signal.SIGTERM, spares_helpers=False)
        self._plan_when_idle(self._finish, SECONDS_BEFORE_SIGKILL)  # A handler may save only now.

    def _hurry(self) -> None:
        """The ranks have had SIGTERM, and get SIGKILL soon however busy they are."""
        self._when_idle = None
        self._agenda.pop(self._terminate, None)
        self._plan(self._finish, SECONDS_BEFORE_SIGKILL)

    def _plan_when_idle(self, action: Callable[[], None], seconds: float) -> None:
        longest = max(self._grace, SECONDS_BEFORE_SIGTERM)
        self._when_idle = action, seconds, self._clock.now() + longest
        self._plan(action, min(seconds, longest))
        self._stage.order("watch")

    def _finish(self) -> None:
        if self._phase is Phase.FINISHING:
            return
        is_success = self._phase is Phase.RUNNING and not self._fates.running()
        self._enter(Phase.FINISHING)
        self._stage.is_mpi_muted = not self._has_mpi_quit
        if not is_success:
            self._patience = SECONDS_TO_FINISH
        patience = min(self._patience, 4 * SECONDS_TO_FINISH)
        self._stage.order("finish", patience=patience, wants_dumps=not is_success)
        if self._is_interrupted:  # Otherwise output is awaited for as long as it flows.
            self._plan(self._abandon, 2 * SECONDS_TO_FINISH)

    def _abandon(self) -> None:
        self._is_abandoned = True

    def _suspend(self) -> None:
        if self._phase is Phase.RUNNING and self._unsuspended is None:
            self._unsuspended = set(self._stage.running)
            self._stage.order("suspend")
            self._plan(self._sleep, SECONDS_TO_SUSPEND)

    def _sleep(self) -> None:
        """The order must be out before this process stops. SIGCONT then leads to `_resume`."""
        os.kill(os.getpid(), signal.SIGSTOP)

    def _resume(self) -> None:
        if self._unsuspended is not None:
            self._unsuspended = None
            self._agenda.pop(self._sleep, None)
            self._stage.order("resume")

    def _enter(self, phase: Phase) -> None:
        self._resume()
        self._phase = phase
        self._agenda.clear()
        self._when_idle = None

    def _plan(self, action: Callable[[], None], seconds: float) -> None:
        time = self._clock.now() + seconds
        self._agenda[action] = min(time, self._agenda.get(action, math.inf))

    def _conclude(self) -> int:
        """The summary, what became of the output, and where the dumps are."""
        error, has_dumps = self._stage.printer.error, bool(dumps.on_this_host())
        if has_dumps and not self._dump_problem:
            self._fates.notes.clear()  # In those, each rank names the folder on its own host.
        status, lines = self._close(), []
        if isinstance(error, BrokenPipeError):
            return status or 128 + signal.SIGPIPE
        if error:
            lines.append(f"cannot write to standard output: {error.strerror}")
            status = 1 if self._stop_signal and not self._is_interrupted else status or 1
        if status and has_dumps:
            where = str(dumps.folder())
            report = f"roundel report {shlex.quote(where)}"
            lines.append(f"The flight recorder is in {where}; `{report}` explains it.")
        if status and self._dump_problem:
            lines.append(self._dump_problem)
        if lines:
            self._stage.say(summary.of_lines(lines), 1 if self._is_interrupted else None)
        return status

    def _close(self) -> int:
        patience = 1 if self._is_interrupted else None
        if (number := self._stop_signal) is not None:
            # Nobody has sent the SIGTERM that follows a failure of the output.
            if number in signals.PREEMPTION and self._is_interrupted:
                self._stage.say(summary.of_preemption(self._fates, number, self._grace), patience)
            elif self._fates.notes and number != signal.SIGPIPE:
                self._stage.say(summary.of_notes(self._fates), patience)
            return 128 + number
        if status := self._fates.status():
            self._stage.say(summary.of_failure(self._fates), patience)
        return status

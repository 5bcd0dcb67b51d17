"""Acts for the launcher on one host: checks it, tests its network, and runs its ranks.

It talks over standard input and output, and ends its ranks when the input closes or falls silent.
"""

import contextlib
import dataclasses
import functools
import os
import queue
import shutil
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from roundel import __version__
from roundel_launcher.agent import mpirun
from roundel_launcher.agent.cgroups import usable_cores
from roundel_launcher.agent.probe import Call, Responder, make_calls, spare_port
from roundel_launcher.agent.supervisor import Supervisor
from roundel_launcher.common import dumps, environment, signals
from roundel_launcher.common.channel import GREETING, Channel, Message, Outbox
from roundel_launcher.common.clock import TICK, Clock, grace_period, longest_silence
from roundel_launcher.common.errors import LaunchError, Share
from roundel_launcher.common.interfaces import own_addresses
from roundel_launcher.driver.output import Sink
from roundel_launcher.network import libraries

SECONDS_TO_CLEAN_UP = 3.0
# Without a launcher, ranks that may be saving are killed once they have been idle for this long.
SECONDS_OF_IDLENESS = 5.0
# A scheduler that signals every process may reach the ssh session before the agent.
SECONDS_FOR_A_SIGNAL = 0.25


class Agent:
    def __init__(self) -> None:
        self._channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
        # From here on, standard input is what the launcher sends for rank 0.
        reader, self._input_pipe = os.pipe()
        os.dup2(reader, 0)
        os.dup2(2, 1)
        os.close(reader)
        self._input: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._responder: Responder | None = None
        self._has_heard = threading.Event()
        self._is_suspended = False
        self._has_callers = False
        self._forwarded: dict[str, str] = {}
        # Set once the job is ending in a way that gives the ranks time to save.
        self._may_be_saving = threading.Event()
        self._ranks_with_errors: set[int] = set()
        self._is_busy = threading.Event()
        self._wants_dumps = False
        self._sent_dumps: dict[str, int] = {}

    def serve(self) -> None:
        self._channel.write(b"\n" + GREETING + __version__.encode() + b"\n")
        handlers = {
            "listen": self._listen,
            "check": self._check,
            "call": self._call,
            "run": self._run,
        }
        while request := self._channel.receive():
            try:
                handlers[request["kind"]](request)
            except LaunchError as error:
                self._channel.send("problem", text=str(error), status=error.status)
            if request["kind"] == "run":
                return

    def _listen(self, _: Message) -> None:
        self._has_callers = True
        if self._responder:
            self._responder.open_to_other_hosts()

    def _check(self, request: Message) -> None:
        self._forwarded = request["environment"]
        environment.adopt(self._forwarded)
        directory, program = os.environ["PWD"], request["program"]
        try:
            os.chdir(directory)
        except OSError as error:
            raise LaunchError(
                f"cannot enter the working directory {directory}: {error.strerror}"
            ) from None
        if shutil.which(program) is None:
            raise LaunchError(f"cannot run {program!r}: no such executable", 127)
        mpi = mpirun.find() if (wanted := request["mpi"]) else None
        if wanted and (mpi is None or mpi.name != wanted):
            raise LaunchError(f"{wanted} or Roundel's module for it is missing; try --no-mpi")
        self._responder = Responder(range(*request["ports"]))
        if self._has_callers:
            self._responder.open_to_other_hosts()
        open_mpi = mpi.program if isinstance(mpi, mpirun.OpenMpi) else None
        self._channel.send(
            "checked",
            configured=libraries.configured_here(open_mpi),
            cores=usable_cores(),
            addresses=[dataclasses.astuple(address) for address in own_addresses()],
            port=self._responder.port,
            store_port=spare_port(range(*request["ports"])),
            word=self._responder.word,
        )

    def _call(self, request: Message) -> None:
        calls = [Call(*call) for call in request["calls"]]
        self._channel.send("called", problems=make_calls(calls, request["grace"]))

    def _run(self, request: Message) -> None:
        share = Share(**request["share"])
        variables = os.environ | self._forwarded | share.environment
        share = dataclasses.replace(share, environment=variables)
        outbox = Outbox(self._send)

        tell = functools.partial(self._tell, outbox)
        supervisor = self._supervisor_for(share, request, tell)
        threading.Thread(target=self._obey, args=[supervisor], daemon=True).start()
        threading.Thread(target=self._feed_input, daemon=True).start()
        threading.Thread(target=self._watch_silence, args=[supervisor], daemon=True).start()
        with signals.caught(signals.ENDING, lambda number: tell("signal", number=number)):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.PREEMPTION)
            supervisor.run()
            outbox.post("done")
            outbox.close(None)

    def _tell(self, outbox: Outbox, kind: str, **fields: Any) -> None:
        """Pass an event on, and note what decides the ranks' end should the launcher be lost."""
        if kind == "busy":
            self._is_busy.set()
        elif kind in ("failed", "lost"):
            self._ranks_with_errors.add(fields["rank"])
        elif kind in ("hello", "exited"):
            self._ranks_with_errors.discard(fields["rank"])
        elif kind == "signal" and fields["number"] in signals.PREEMPTION:
            self._may_be_saving.set()
        outbox.post(kind, **fields)

    def _send(self, kind: str, **fields: Any) -> None:
        if kind == "done" and self._wants_dumps:
            self._send_dumps()
        self._channel.send(kind, **fields)
        if kind == "exited" and fields["code"]:  # The host may be gone before the job ends.
            self._send_dumps()

    def _send_dumps(self) -> None:
        for dump in dumps.read_new(self._sent_dumps):
            self._channel.send("dump", **dump)

    def _supervisor_for(
        self, share: Share, request: Message, tell: Callable[..., None]
    ) -> Supervisor:
        if self._responder:
            self._responder.stop()
        return Supervisor(share, self._open_sink, tell)

    def _open_sink(self, rank: int | None, stream: str) -> Sink:
        return lambda data: self._channel.send("output", data, rank=rank, stream=stream)

    def _obey(self, supervisor: Supervisor) -> None:
        while order := self._channel.receive():
            self._has_heard.set()
            match order:
                case {"kind": "suspend" | "resume" as kind}:
                    self._is_suspended = kind == "suspend"
                case {"kind": "watch"} | {"kind": "signal", "spares_helpers": True}:
                    self._may_be_saving.set()
                case {"kind": "finish", "wants_dumps": True}:
                    self._wants_dumps = True
            if order["kind"] == "input":
                self._input.put(order["data"])
            elif order["kind"] == "listen":
                self._listen(order)
            elif order["kind"] != "pulse":
                supervisor.obey(order)
        if self._may_be_saving.wait(SECONDS_FOR_A_SIGNAL):
            self._let_ranks_save(supervisor)
        _abandon(supervisor)

    def _watch_silence(self, supervisor: Supervisor) -> None:
        clock, limit, last_heard = Clock(), longest_silence(), 0.0
        while clock.now() - last_heard < limit:
            if self._has_heard.wait(TICK) or self._is_suspended:
                self._has_heard.clear()
                last_heard = clock.now()
        self._preempt_ranks(supervisor)
        _abandon(supervisor)

    def _preempt_ranks(self, supervisor: Supervisor) -> None:
        if not (self._ranks_with_errors or self._may_be_saving.is_set()):
            # Nothing has told them that the job is over.
            supervisor.obey({"kind": "signal", "number": signal.SIGTERM, "spares_helpers": True})
        self._let_ranks_save(supervisor)

    def _let_ranks_save(self, supervisor: Supervisor) -> None:
        supervisor.obey({"kind": "watch"})
        deadline = time.monotonic() + grace_period()
        while (left := deadline - time.monotonic()) > 0:
            self._is_busy.clear()
            if not self._is_busy.wait(min(left, SECONDS_OF_IDLENESS)):
                return

    def _feed_input(self) -> None:
        with contextlib.suppress(OSError), open(self._input_pipe, "wb") as pipe:
            while data := self._input.get():
                pipe.write(data)
                pipe.flush()
                self._channel.send("input taken")


def _abandon(supervisor: Supervisor) -> None:
    """End this host's part of a job whose launcher is gone, or out of reach."""
    supervisor.obey({"kind": "finish", "patience": SECONDS_TO_CLEAN_UP})
    time.sleep(SECONDS_TO_CLEAN_UP + 1)
    os._exit(1)  # Output that nobody takes would hold this process until TCP gives up.


if __name__ == "__main__":
    Agent().serve()

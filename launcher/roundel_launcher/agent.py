"""Acts for the launcher on one host: checks it, tests its network, and runs its ranks.

It talks over standard input and output, and takes its ranks along when the input closes.
"""

import contextlib
import dataclasses
import os
import queue
import shutil
import signal
import threading
import time

from roundel import __version__
from roundel_launcher import local, mpirun
from roundel_launcher.channel import GREETING, Channel, Message
from roundel_launcher.cores import usable_cores
from roundel_launcher.interfaces import own_addresses
from roundel_launcher.job import LaunchError, Share
from roundel_launcher.output import Sink
from roundel_launcher.probe import Call, Responder, make_calls
from roundel_launcher.supervisor import Supervisor

# Only by sending does a connection learn that the launcher's machine is gone.
SECONDS_BETWEEN_PULSES = 10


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

    def serve(self) -> None:
        self._channel.write(b"\n" + GREETING + __version__.encode() + b"\n")
        handlers = {"check": self._check, "call": self._call, "run": self._run}
        while request := self._channel.receive():
            try:
                handlers[request["kind"]](request)
            except LaunchError as error:
                self._channel.send("problem", text=str(error), status=error.status)
            if request["kind"] == "run":
                return

    def _check(self, request: Message) -> None:
        os.environ.update(request["environment"])
        directory, program = os.environ["PWD"], request["program"]
        try:
            os.chdir(directory)
        except OSError as error:
            raise LaunchError(
                f"cannot enter the working directory {directory}: {error.strerror}"
            ) from None
        if shutil.which(program) is None:
            raise LaunchError(f"cannot run {program!r}: no such executable", 127)
        if (wanted := request["mpi"]) and ((mpi := mpirun.find()) is None or mpi.name != wanted):
            raise LaunchError(f"{wanted} or Roundel's module for it is missing; try --no-mpi")
        self._responder = Responder(range(*request["ports"]))
        self._channel.send(
            "checked",
            cores=usable_cores(),
            addresses=[dataclasses.astuple(address) for address in own_addresses()],
            port=self._responder.port,
            word=self._responder.word,
        )

    def _call(self, request: Message) -> None:
        calls = [Call(*call) for call in request["calls"]]
        self._channel.send("called", problems=make_calls(calls, request["grace"]))

    def _run(self, request: Message) -> None:
        if self._responder:
            self._responder.stop()
        share = Share(**request["share"])
        share = dataclasses.replace(share, environment=os.environ | share.environment)
        supervisor = Supervisor(self._open_sink, self._tell_failure, f" on {request['host']}")
        threading.Thread(target=self._obey, args=[supervisor], daemon=True).start()
        threading.Thread(target=self._feed_input, daemon=True).start()
        threading.Thread(target=self._pulse, daemon=True).start()
        self._channel.send("done", status=local.run(share, supervisor))

    def _open_sink(self, rank: int | None, stream: str) -> Sink:
        return lambda data: self._channel.send("output", data, rank=rank, stream=stream)

    def _tell_failure(self, status: int) -> None:
        # On a thread, since output that nobody reads holds up the channel.
        news = threading.Thread(
            target=self._channel.send, args=["failed"], kwargs={"status": status}, daemon=True
        )
        news.start()

    def _obey(self, supervisor: Supervisor) -> None:
        while order := self._channel.receive():
            if order["kind"] == "input":
                self._input.put(order["data"])
            elif order["kind"] == "signal":
                supervisor.interrupt(order["number"])
            elif order["kind"] == "fail":
                supervisor.fail(order["status"])
        supervisor.interrupt(signal.SIGKILL)

    def _feed_input(self) -> None:
        with contextlib.suppress(OSError), open(self._input_pipe, "wb") as pipe:
            while data := self._input.get():
                pipe.write(data)
                pipe.flush()
                self._channel.send("input taken")

    def _pulse(self) -> None:
        while True:
            time.sleep(SECONDS_BETWEEN_PULSES)
            self._channel.send("pulse")


if __name__ == "__main__":
    Agent().serve()

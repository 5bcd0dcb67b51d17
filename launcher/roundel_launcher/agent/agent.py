"""Answers the driver's requests about this host, and then runs its workers."""

import dataclasses
import math
import os
import queue
import shutil
import signal
import threading
from collections.abc import Callable

from roundel_launcher.agent import messages as m
from roundel_launcher.agent import mpirun, network_config, probe
from roundel_launcher.agent.cgroups import usable_cores
from roundel_launcher.agent.elastic import ElasticSupervisor
from roundel_launcher.agent.stream import Outbox
from roundel_launcher.agent.supervisor import Supervisor
from roundel_launcher.common import environment
from roundel_launcher.common.errors import LaunchError


class Agent:
    """It can run on a thread of the launcher. `__main__.py` adds what a separate process needs."""

    def __init__(
        self, receive: Callable[[], m.Message | None], send: Callable[[m.Message], None]
    ) -> None:
        self._receive = receive
        self._send = send
        self._probe_server: probe.ProbeServer | None = None
        self._launcher_environment: dict[str, str] = {}
        self._late_requests: queue.SimpleQueue[m.Request] = queue.SimpleQueue()

    def serve(self) -> None:
        """Returns once the workers are gone, or if the driver disconnects before it starts any."""
        while message := self._receive():
            if isinstance(message, m.Request):
                self._answer(message)
            elif isinstance(message, m.WorkerSpec):
                self._run(message)
                return

    def _answer(self, request: m.Request) -> None:
        try:
            self._send(self._reply_to(request))
        except LaunchError as error:
            self._send(m.Rejected(str(error), error.status))

    def _reply_to(self, request: m.Request) -> m.Reply:
        match request:
            case m.CheckHost():
                return self._check_host(request)
            case m.Listen():
                return self._listen(request)
            case m.Probe():
                return m.ProbeResult(probe.probe(request.targets, request.grace, request.timeout))
            case m.GatherFacts():
                return self._gather_facts(request)
        return m.Reply()

    def _listen(self, request: m.Listen) -> m.Endpoint:
        self._probe_server = self._probe_server or probe.ProbeServer(range(*request.ports))
        return self._probe_server.listen(request.is_public, request.padding)

    def _check_host(self, request: m.CheckHost) -> m.HostReport:
        self._launcher_environment = request.environment
        environment.adopt(request.environment)
        if directory := request.environment.get("PWD"):
            try:
                os.chdir(directory)
            except OSError as error:
                text = f"cannot enter the working directory {directory}: {error.strerror}"
                raise LaunchError(text) from None
        if shutil.which(request.program) is None:
            raise LaunchError(f"cannot run {request.program!r}: no such executable", 127)
        mpi = mpirun.find() if request.mpi else None
        if request.mpi and (mpi is None or mpi.name != request.mpi):
            raise LaunchError(f"{request.mpi} or Roundel's module for it is missing; try --no-mpi")
        endpoint = self._listen(request.listen) if request.listen else None
        store_port = probe.free_port(range(*request.listen.ports) if request.listen else range(0))
        open_mpi = mpi.program if isinstance(mpi, mpirun.OpenMpi) else None
        configured = network_config.configured_variables(open_mpi)
        return m.HostReport(usable_cores(), store_port, configured, endpoint)

    def _gather_facts(self, request: m.GatherFacts) -> m.Reply:
        from roundel_launcher.agent import facts  # It is slow to import, and no job needs it.

        # An agent that hangs in a device driver would never notice that the doctor has left.
        signal.alarm(2 * math.ceil(request.timeout))
        environment.adopt(request.environment)
        found = facts.gather(lambda step: self._send(m.Progress(step)))
        signal.alarm(0)
        return found

    def _run(self, spec: m.WorkerSpec) -> None:
        variables = os.environ | self._launcher_environment | spec.environment
        spec = dataclasses.replace(spec, environment=variables)
        if self._probe_server and not spec.is_elastic:  # An elastic job probes when hosts join.
            self._probe_server.stop()
        self._outbox = Outbox(self._send)
        kind = ElasticSupervisor if spec.is_elastic else Supervisor
        self._supervisor = kind(spec, self._post, self._send)
        for task in (self._receive_commands, self._answer_late_requests):
            threading.Thread(target=task, daemon=True).start()
        self._supervise()

    def _supervise(self) -> None:
        self._supervisor.run()
        self._outbox.post(m.Done())
        self._outbox.close(None)

    def _post(self, event: m.Message) -> None:
        self._outbox.post(event)

    def _receive_commands(self) -> None:
        while message := self._receive():
            self._handle(message)
        self._on_disconnect()

    def _handle(self, message: m.Message) -> None:
        if isinstance(message, m.Request):
            self._late_requests.put(message)  # A probe takes seconds, and commands cannot wait.
        elif not isinstance(message, m.Heartbeat):
            self._supervisor.submit(message)

    def _answer_late_requests(self) -> None:
        while True:
            self._answer(self._late_requests.get())

    def _on_disconnect(self) -> None:
        self._supervisor.abandon()

"""The supervisor of an elastic job's host, which gets its workers one by one."""

import contextlib
import os
import re
import signal
import socket
import threading
from collections.abc import Callable
from pathlib import Path

from roundel_launcher.agent import messages as m
from roundel_launcher.agent import probe
from roundel_launcher.agent.commit_server import CommitServer
from roundel_launcher.agent.processes import Child
from roundel_launcher.agent.server import Packet
from roundel_launcher.agent.stream import HEARTBEAT_SECONDS
from roundel_launcher.agent.supervisor import Supervisor
from roundel_launcher.agent.workers import Worker, signal_trees
from roundel_launcher.common.clock import grace_period


class ElasticSupervisor(Supervisor):
    def __init__(
        self,
        spec: m.WorkerSpec,
        post: Callable[[m.Message], None],
        send_output: Callable[[m.Output], None],
    ) -> None:
        super().__init__(spec, post, send_output)
        self._input_path = Path(f"/proc/self/fd/{os.memfd_create('input')}")
        self._input_path.write_bytes(spec.data)
        # For each worker, the rendezvous port that it would use as rank 0.
        self._ports: dict[int, socket.socket] = {}
        self._join_requests: list[Packet] = []
        # Workers that wait for a generation. Heartbeats show them that the agent is alive.
        self._waiting: set[int] = set()
        self._next_heartbeat = 0.0
        self._commits = CommitServer(self._server.name, post)

    def abandon(self) -> None:
        self._commits.write(self._able_to_write(None), grace_period())
        super().abandon()

    def _able_to_write(self, coming_signal: int | None) -> set[int]:
        """A program that handles the signal needs the grace period for itself."""
        running = (worker for worker in list(self._workers.values()) if not worker.is_stopped)
        return {w.number for w in running if not _has_handler(w.runtime_pid, coming_signal)}

    def _write_commits(self, workers: set[int]) -> None:
        self._commits.write(workers, grace_period())
        self._post(m.CommitsWritten())

    def _execute(self, command: m.Message) -> None:
        match command:
            case m.StartWorker(number, environment):
                self._start_worker(number, environment)
            case m.Notify(header, text, int(number)) if number in self._workers:
                if header.startswith(("assign", "dismissed")):
                    self._waiting.discard(number)
                if command.skip_commit:
                    self._commits.release(number)
                self._server.send(header, text, self._workers[number].runtime_pid)
            case m.KillWorker(number) if number in self._workers:
                signal_trees([self._workers[number]], signal.SIGKILL)
            case m.WriteCommits(coming_signal):
                workers = self._able_to_write(coming_signal)
                threading.Thread(target=self._write_commits, args=[workers], daemon=True).start()
            case _:
                super()._execute(command)

    def _start_worker(self, number: int, variables: dict[str, str]) -> None:
        spec = self._spec
        try:
            with self._input_path.open("rb") as stdin:  # Each worker has its own file offset.
                child = Child(spec.command, spec.environment | variables, stdin=stdin.fileno())
            # With the pid set now, a worker that is stopped before its `init` is noticed too.
            self._add_worker(number, child).runtime_pid = child.pid
        except OSError as error:
            self._report_start_failure(error)

    def _step(self) -> None:
        super()._step()
        for worker in [worker for worker in self._workers.values() if worker.has_ended]:
            self._remove(worker)
        if requests := self._join_requests:
            self._join_requests = []
            # A worker's packets from its last generation came on another connection, and go first.
            for packet in self._server.receive():
                self._on_packet(packet)
            for packet in requests:
                self._on_join_request(packet)
        if self._clock.now() >= self._next_heartbeat:
            self._next_heartbeat = self._clock.now() + HEARTBEAT_SECONDS
            for number in self._waiting & self._workers.keys():
                self._server.send("wait", "", self._workers[number].runtime_pid)

    def _on_packet(self, packet: Packet) -> None:
        if packet.kind == "join":
            self._join_requests.append(packet)
        else:
            super()._on_packet(packet)

    def _on_join_request(self, packet: Packet) -> None:
        if worker := self._workers.get(packet.numbers[0]):
            worker.runtime_pid = packet.sender
            self._waiting.add(worker.number)
            self._ports[worker.number] = port = probe.reserve(range(*probe.allowed_ports()))
            self._post(m.JoinRequested(worker.number, port.getsockname()[1]))

    def _sender_of(self, packet: Packet) -> Worker | None:
        return next((w for w in self._workers.values() if w.runtime_pid == packet.sender), None)

    def _remove(self, worker: Worker) -> None:
        """The job goes on, so the worker's data loaders are killed now and not at its end."""
        worker.child.reap()
        self._children.remove(worker.child)
        del self._workers[worker.number]
        self._ports.pop(worker.number, None)


def _has_handler(pid: int | None, number: int | None) -> bool:
    with contextlib.suppress(OSError):
        if pid and number:
            caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text("latin-1"))
            return caught is not None and bool(int(caught[1], 16) >> (number - 1) & 1)
    return False

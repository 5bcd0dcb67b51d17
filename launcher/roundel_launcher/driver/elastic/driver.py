"""Runs an elastic job. Events go to `Membership`, and its decisions go to the agents."""

import contextlib
import functools
import os
import random
import signal
import stat
import sys
import threading
from collections.abc import Callable, Mapping, Sequence

from roundel_launcher import backends
from roundel_launcher.agent import messages as m
from roundel_launcher.agent.probe import PROBE_TIMEOUT, allowed_ports
from roundel_launcher.agent.stream import HEARTBEAT_SECONDS
from roundel_launcher.common import clock, environment, signals
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.hosts import Host, Slots
from roundel_launcher.common.interfaces import Address, iface
from roundel_launcher.driver import startup
from roundel_launcher.driver.driver import SIGKILL_DELAY, Driver, Phase
from roundel_launcher.driver.elastic.discovery import Discovery
from roundel_launcher.driver.elastic.last_commit import LastCommit
from roundel_launcher.driver.elastic.membership import Membership, Timeouts
from roundel_launcher.driver.output import Printer
from roundel_launcher.driver.placement import Placement
from roundel_launcher.driver.result import NodeFailure, RankResult, exit_text
from roundel_launcher.driver.spec import JobSpec
from roundel_launcher.network import libraries, links, routes

LOG_TIMEOUT = 0.2
# These would end a worker before it could write its commit. Ctrl-C raises an exception in it.
FATAL_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGQUIT)


class ElasticDriver(Driver):
    """Its public methods implement `Actions`. Its result is that of the latest generation."""

    def __init__(self, job: JobSpec, printer: Printer) -> None:
        super().__init__(job, printer)
        assert job.elastic
        self._elastic = job.elastic
        self._heartbeat_timeout = clock.peer_timeout() + 2 * HEARTBEAT_SECONDS
        timeouts = Timeouts(clock.peer_timeout(), clock.start_timeout())
        self._membership = Membership(
            job.elastic, job.size, timeouts, self, self._clock.now, random.Random()
        )
        # Any worker may be lost, so none can own a pipe or terminal. A file is copied to each.
        is_file = sys.stdin is not None and stat.S_ISREG(os.fstat(0).st_mode)
        self._input = sys.stdin.buffer.read() if is_file else b""
        self._slots: Slots = {}
        self._hosts_seen: list[Host] = []
        self._reports: dict[Host, m.HostReport] = {}
        self._routes: dict[Host, list[Address]] = {}
        # Each worker's host and slot, and the rendezvous port of those that wait for a generation.
        self._workers: dict[int, tuple[Host, int]] = {}
        self._waiting: dict[int, int] = {}
        # Workers that have joined no generation yet. Before the first one, they are the result.
        self._new_workers = self._result.ranks
        self._end_reason: str | None = None
        self._last_commit = LastCommit()
        # While workers write their last commit: the hosts that are not done, and what follows.
        self._writing: set[Host] = set()
        self._after_writing: Callable[[], None] | None = None

    def run(self) -> int:
        discovery: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if script := self._elastic.discovery_script:
            discovery = Discovery(
                script,
                self._elastic.slots_per_host or 1,
                self._list_hosts,
                lambda text: self._pool.post(lambda: self.log(text)),
            )
        else:
            self._list_hosts(self._job.slots)
        with discovery:
            return super().run()

    def connect(self, host: Host) -> None:
        try:
            self._pool.connect(host)
        except LaunchError as error:
            event = m.Disconnected(str(error), error.status)
            self._pool.post(lambda: self._handle(host, event))
            return
        # No host listens for probes from outside until the job has a second one.
        if host not in self._hosts_seen:
            self._hosts_seen.append(host)
            if len(self._hosts_seen) == 2:
                self._pool.send(self._hosts_seen[0], m.Listen(allowed_ports()))
        self._pool.send(host, startup.check_request(self._job, len(self._hosts_seen) > 1))

    def disconnect(self, host: Host) -> None:
        self._pool.disconnect(host)

    def check_links(self, hosts: Sequence[Host]) -> None:
        endpoints = {host: startup.endpoint_of(host, self._reports[host]) for host in hosts}
        timeout = min(clock.peer_timeout(), PROBE_TIMEOUT)

        def prober(targets: list[list[m.Target]], grace: float) -> list[list[str]]:
            probes = {
                h: m.Probe(own, grace, timeout) for h, own in zip(hosts, targets, strict=True)
            }
            replies = self._pool.ask({h: p for h, p in probes.items() if p.targets}, timeout + 2)
            return routes.problems_of(probes, replies)

        def conclude(usable: dict[Host, list[Address]], broken: list[links.BrokenLink]) -> None:
            self._routes.update(usable)
            if self._phase is Phase.RUNNING:
                self._membership.links_checked(broken)

        def check() -> None:
            outcome = links.check_links(endpoints, iface(), prober)
            self._pool.post(lambda: conclude(*outcome))

        threading.Thread(target=check, daemon=True).start()

    def start(self, worker: int, host: Host, slot: int) -> None:
        self._workers[worker] = host, slot
        self._new_workers[worker] = RankResult(worker, str(host))
        local_size = min(max(self._slots.get(host, 0), slot + 1), self._elastic.max_ranks)
        variables = environment.thread_counts(self._reports[host].cores, local_size)
        variables |= {"ROUNDEL_ELASTIC": str(worker), "ROUNDEL_SLOT": str(slot)}
        self._pool.send(host, m.StartWorker(worker, variables))

    def start_generation(self, generation: int, workers: Mapping[Host, Sequence[int]]) -> None:
        known = self._result.ranks | self._new_workers
        members = [worker for own in workers.values() for worker in own]
        self._result.ranks = {
            worker: RankResult(rank, known[worker].host, known[worker].pid, runtime_rank=rank)
            for rank, worker in enumerate(members)
        }
        self._result.node_failures.clear()
        self._result.notes.clear()
        self._new_workers = {
            worker: result
            for worker, result in self._new_workers.items()
            if worker not in self._result.ranks and not result.has_ended
        }

        ranks = {host: [self._result.ranks[w].rank for w in own] for host, own in workers.items()}
        placement = Placement(ranks, self._job.sets_torchrun_variables)
        first, is_one_host = next(iter(workers)), len(workers) == 1
        url = routes.rendezvous_url(self._routes[first], self._waiting[members[0]])
        rendezvous = environment.rendezvous(len(members), "" if is_one_host else url)
        master = self._routes[first][0].ip, self._reports[first].store_port
        for host, own in workers.items():
            network = libraries.across_hosts(self._routes[host][0], self._reports[host].configured)
            per_rank = placement.variables(host, *master, has_mpi=False)
            for worker, variables in zip(own, per_rank, strict=True):
                variables |= rendezvous | ({} if is_one_host else network)
                # Programs choose a GPU by these, and a survivor must keep the one that it has.
                for name in variables.keys() & {"LOCAL_RANK", "HOROVOD_LOCAL_RANK"}:
                    variables[name] = str(self._workers[worker][1])
                del self._waiting[worker]
                text = "".join(f"{name}={value}\n" for name, value in variables.items())
                self.notify(worker, f"assign {generation}", text)

    def notify(self, worker: int, header: str, text: str = "") -> None:
        if is_dismissed := header == "dismissed":
            self._result.ranks.pop(worker, None)
        self._pool.send(self._workers[worker][0], m.Notify(header, text, worker, is_dismissed))

    def kill(self, worker: int) -> None:
        if result := self._result.ranks.get(worker):
            result.was_signalled = True
        self._pool.send(self._workers[worker][0], m.KillWorker(worker))

    def log(self, text: str) -> None:
        self._printer.log([text], LOG_TIMEOUT)

    def end(self, reason: str | None) -> None:
        self._end_reason = reason
        if reason is None:
            self._finish()
        else:
            self._write_commits(then=self._give_up)

    def _prepare(self) -> None:
        """Hosts are checked as they join."""

    def _start(self) -> None:
        self._schedule(self._advance, 0)

    def _is_active(self) -> bool:
        """At times the job has no host, and waits for one."""
        return super()._is_active() or self._phase is not Phase.FINISHING

    def _list_hosts(self, slots: Slots) -> None:
        backends.resolve(slots)  # On the discovery's thread, slow look-ups delay nothing else.
        self._slots = slots
        self._pool.post(lambda: self._membership.hosts_listed(slots))

    def _give_up(self) -> None:
        self._enter(Phase.FAILING)
        self._terminate()
        self._finish_if_over()

    def _write_commits(self, then: Callable[[], None], coming_signal: int | None = None) -> None:
        if self._after_writing is None:
            self._resume()
            self._writing = set(self._pool.running)
            self._pool.broadcast(m.WriteCommits(coming_signal))
        self._after_writing = then

    def _advance(self) -> None:
        if self._after_writing is not None:
            if self._writing.isdisjoint(self._pool.running):
                self._after_writing()
        # Drain pending events before updating membership.
        elif self._suspending is None and not self._pool.has_events():
            self._membership.advance()
        if self._phase is Phase.RUNNING:
            self._schedule(self._advance, 0)

    def _handle(self, host: Host, event: m.Message) -> None:
        is_running = self._phase is Phase.RUNNING
        if isinstance(event, m.HostError):
            self._pool.disconnect(host)
        match event:
            case m.CommitReport():
                self._last_commit.note_report(str(host), event)
            case m.CommitsWritten():
                self._writing.discard(host)
            case m.HostReport() if is_running:
                self._reports[host] = event
                spec = m.WorkerSpec(self._job.command, is_elastic=True, data=self._input)
                self._pool.start(host, spec)
                self._membership.host_checked(host)
            case m.Signalled() if is_running:
                self._membership.host_preempted(host)
            case m.HostError(text, status) if is_running:
                self._on_host_lost(host, text, status)
            case m.Done() if is_running:
                self._on_host_lost(host, "its agent has given up", 1)
            case m.WorkerEvent() if is_running:
                self._on_worker_event(event)
            case m.JoinRequested(worker):
                self._turn_away(worker)
            case m.WorkerEvent(worker) if worker not in self._result.ranks:
                pass
            case _:
                super()._handle(host, event)

    def _on_worker_event(self, event: m.WorkerEvent) -> None:
        if isinstance(event, m.Stopped) and event.is_stopped and self._suspending is not None:
            return
        membership, worker = self._membership, event.worker
        if worker in self._result.ranks:
            self._result.record(event, self._clock.now())
        match event:
            case m.Started() if worker in self._new_workers:
                self._new_workers[worker].pid = event.pid
            case m.JoinRequested():
                self._waiting[worker] = event.port
                membership.join_requested(worker)
            case m.Initialized():
                membership.initialized(worker)
            case m.Synced():
                membership.synced(worker, event.commits)
                self._last_commit.note_progress(event.commits)
            case m.PeerLost():
                membership.failed(worker, event.text, event.culprit)
            case m.Failed():
                membership.failed(worker, event.text)
            case m.Stopped():
                membership.stopped(worker, event.is_stopped)
            case m.Exited(_, code, is_oom):
                if result := self._result.ranks.get(worker):
                    self._announce_exit(result)
                else:
                    self._new_workers.pop(worker, None)
                self._waiting.pop(worker, None)
                membership.exited(worker, code, is_oom, exit_text(code, is_oom))

    def _on_host_lost(self, host: Host, text: str, status: int) -> None:
        has_started = self._new_workers is not self._result.ranks
        ranks = self._result.ranks.values()
        had_members = any(rank.host == str(host) and not rank.has_ended for rank in ranks)
        if had_members and has_started:
            self._last_commit.note_lost_host(str(host))
        if had_members or not has_started:
            failure = NodeFailure(str(host), text, status, self._clock.now(), is_host_lost=True)
            self._result.node_failures.append(failure)
        self._membership.host_lost(host, text)

    def _turn_away(self, worker: int) -> None:
        """Dismiss it, but unlike `notify` keep it in the result and let it write its commit."""
        host, _ = self._workers[worker]
        self._pool.send(host, m.Notify("dismissed", "the job is ending", worker))

    def _stop(self, number: int) -> None:
        if self._phase is Phase.RUNNING and number in FATAL_SIGNALS:
            self._write_commits(functools.partial(self._pass_signal_on, number), number)
        else:
            self._pass_signal_on(number)

    def _pass_signal_on(self, number: int) -> None:
        super()._stop(number)
        if number == signal.SIGINT and self._phase is Phase.STOPPING:
            del self._timers[self._finish]  # A large commit takes longer to write.
            self._schedule_when_idle(self._finish, SIGKILL_DELAY)
        if number in signals.PREEMPTION:  # A worker that handles the signal would go on waiting.
            for worker in self._waiting:
                self._turn_away(worker)

    def _summarize(self) -> tuple[int, list[str]]:
        status, lines = super()._summarize()
        if self._end_reason is not None and self._stop_signal is None:
            if not any(rank.has_failed for rank in self._result.ranks.values()):
                status, lines = status or 1, []
            lines.insert(0, f"the job cannot go on: {self._end_reason}")
        return status, lines + (self._last_commit.lines() if status else [])

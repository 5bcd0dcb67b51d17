"""The stage of an elastic job: agents on hosts that come and go, and their workers."""

import contextlib
import dataclasses
import functools
import itertools
import os
import queue
import secrets
import stat
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from roundel_launcher.agent import probe
from roundel_launcher.backends.process import RemoteAgent, Ssh
from roundel_launcher.cli.elastic_flags import Elasticity
from roundel_launcher.common import environment
from roundel_launcher.common.channel import Message, Outbox
from roundel_launcher.common.errors import LaunchError, Share
from roundel_launcher.common.hosts import Host, Slots
from roundel_launcher.common.interfaces import Address
from roundel_launcher.driver import fixed as cluster
from roundel_launcher.driver.crew import Crew
from roundel_launcher.driver.output import Printer
from roundel_launcher.driver.pool import Fleet
from roundel_launcher.driver.rank_variables import Seating
from roundel_launcher.network import libraries
from roundel_launcher.network import routes as network
from roundel_launcher.network.links import survey

# Among the running hosts until the job ends, since at times there is no other.
LAUNCHER = ""


@dataclass(frozen=True)
class ElasticJob:
    command: list[str]
    # How many ranks it waits for at its start.
    size: int
    rules: Elasticity
    # None if a script discovers them.
    slots: Slots | None
    ssh: Ssh
    is_for_torch: bool


class Pool(Fleet):
    """Its events of a host have that as "site", and those of a worker have its number as "rank"."""

    def __init__(self, job: ElasticJob, crew: Crew, printer: Printer, call_patience: float) -> None:
        super().__init__(crew, printer)
        self._job = job
        self._call_patience = min(call_patience, probe.SECONDS_TO_ANSWER)
        # No one worker lasts long enough to be given a stream, but each can have a copy of a file.
        is_file = sys.stdin is not None and stat.S_ISREG(os.fstat(0).st_mode)
        self._input = sys.stdin.buffer.read() if is_file else b""
        self._is_here = functools.cache(Host.is_this_one)
        self._agents: dict[Host, RemoteAgent] = {}
        self._deadlines: dict[RemoteAgent, float] = {}
        self._reports: dict[Host, Message] = {}
        self._slots: Slots = {}
        self._routes: dict[Host, list[Address]] = {}
        # For each worker, its host, its slot, and the port that it has offered for a rendezvous.
        self._homes: dict[int, Host] = {}
        self._own_slots: dict[int, int] = {}
        self._ports: dict[int, int] = {}
        self._surveys = itertools.count()
        self._answers: queue.SimpleQueue[Message] = queue.SimpleQueue()

    def list_hosts(self, slots: Slots) -> None:
        """On any thread, which it holds up while names are resolved."""
        for host in slots:
            self._is_here(host)
        self._slots = slots
        self.post("listed", slots=slots)

    def start(self) -> None:
        self.running.add(LAUNCHER)

    def order(self, kind: str, **fields: Any) -> None:
        super().order(kind, **fields, is_from_launcher=True)
        if kind == "suspend":
            self.post("suspended", host=LAUNCHER)
        elif kind == "finish":
            self.running.discard(LAUNCHER)
            for agent in list(self._deadlines):
                self.disconnect(agent.host)

    def has_events(self) -> bool:
        return not self._crew.events.empty()

    def next_event(self, patience: float) -> Message | None:
        for agent, deadline in self._deadlines.items():
            if self._clock.now() > deadline:
                return self._sort(agent, {"kind": "gone", **self._crew.silence})
        return super().next_event(patience)

    def connect(self, host: Host) -> None:
        way = None if self._is_here(host) else self._job.ssh
        try:
            (agent,) = self._crew.connect({host: way}, self.open_sink)
        except LaunchError as error:
            self.post("gone", site=host, host=str(host), text=str(error), status=error.status)
            return
        self._agents[host] = agent
        self._deadlines[agent] = self._clock.now() + self._crew.patience

    def disconnect(self, host: Host) -> None:
        if agent := self._agents.pop(host, None):
            self._deadlines.pop(agent, None)
            self._last_heard.pop(agent, None)
            if outbox := self._outboxes.pop(agent, None):
                outbox.close(0)
            self.running &= {LAUNCHER, *(str(other.host) for other in self._outboxes)}
            threading.Thread(target=self._send_off, args=[agent], daemon=True).start()

    def survey(self, hosts: Sequence[Host]) -> None:
        stations = {host: cluster.station_of(host, self._reports[host]) for host in hosts}
        outboxes = [self._outboxes.get(self._agents[host]) for host in hosts]

        def run() -> None:
            caller = functools.partial(self._have_call, outboxes)
            routes, cuts = survey(stations, os.environ.get("ROUNDEL_IFACE", ""), caller)
            self._routes.update(routes)
            self.post("surveyed", cuts=cuts)

        threading.Thread(target=run, daemon=True).start()

    def start_worker(self, worker: int, host: Host, slot: int) -> None:
        self._homes[worker], self._own_slots[worker] = host, slot
        sharers = min(max(self._slots.get(host, 0), slot + 1), self._job.rules.most_ranks)
        variables = environment.thread_counts(self._reports[host]["cores"], sharers)
        variables |= {"ROUNDEL_ELASTIC": str(worker), "ROUNDEL_SLOT": str(slot)}
        self.order_worker(worker, "start", variables=variables)

    def order_worker(self, worker: int, kind: str, **fields: Any) -> None:
        if (agent := self._agents.get(self._homes[worker])) and agent in self._outboxes:
            self._outboxes[agent].post(kind, worker=worker, **fields)

    def seat(self, generation: int, places: Mapping[Host, Sequence[int]]) -> None:
        counter = itertools.count()
        ranks = {host: [next(counter) for _ in workers] for host, workers in places.items()}
        seating = Seating(ranks, self._job.is_for_torch)
        first = next(iter(places))
        rendezvous = secrets.token_hex(16)
        if len(places) > 1:
            rendezvous = network.rendezvous(self._routes[first], self._ports[places[first][0]])
        common = environment.meeting(seating.size(), rendezvous)
        store = self._routes[first][0].ip, self._reports[first]["store_port"]
        for host, workers in places.items():
            own = libraries.across_hosts(self._routes[host][0]) if len(places) > 1 else {}
            seats = seating.variables(host, *store, has_mpi=False)
            for worker, rank, seat in zip(workers, ranks[host], seats, strict=True):
                variables = common | {"ROUNDEL_RANK": str(rank)} | own | seat
                # Programs choose a GPU by these, and a survivor keeps the one that it has.
                for name in variables.keys() & {"LOCAL_RANK", "HOROVOD_LOCAL_RANK"}:
                    variables[name] = str(self._own_slots[worker])
                text = "".join(f"{name}={value}\n" for name, value in variables.items())
                self.order_worker(worker, "say", header=f"seat {generation}", text=text)

    def _sort(self, agent: RemoteAgent | None, event: Message) -> Message | None:
        if agent is None:
            return event
        if self._agents.get(host := agent.host) is not agent:
            return None
        match event["kind"]:
            case "ready":
                agent.send("check", **cluster.check_request(self._job.command))
            case "checked":
                self._reports[host] = event
                self._put_to_work(agent)
            case "called":
                self._answers.put(event | {"outbox": self._outboxes[agent]})
            case "seek":
                self._ports[event["rank"]] = event["port"]
            case "done" | "gone" | "problem":
                self.disconnect(host)
        return event | {"host": str(host), "site": host}

    def _put_to_work(self, agent: RemoteAgent) -> None:
        del self._deadlines[agent]
        share = dataclasses.asdict(Share([], self._job.command, {}))
        self._outboxes[agent] = Outbox(agent.send)
        self._outboxes[agent].post("run", data=self._input, share=share)
        self._last_heard[agent] = self._clock.now()
        self.running.add(str(agent.host))

    def _send_off(self, agent: RemoteAgent) -> None:
        """An agent whose input closes ends its workers. The connection to it may be clogged."""
        threading.Thread(target=agent.hang_up, daemon=True).start()
        agent.wait_or_kill(time.monotonic() + probe.SECONDS_TO_ANSWER)
        self._crew.agents.remove(agent)

    def _have_call(
        self, outboxes: list[Outbox | None], calls: list[list[probe.Call]], grace: float
    ) -> list[list[str]]:
        """An agent that gives no answer has no complaint. The others will have one about it."""
        number, patience = next(self._surveys), self._call_patience
        asked = {box: own for box, own in zip(outboxes, calls, strict=True) if box and own}
        for outbox, own in asked.items():
            outbox.post("call", survey=number, calls=own, grace=grace, patience=patience)
        problems: dict[Outbox | None, list[str]] = {}
        deadline = time.monotonic() + patience + 2
        with contextlib.suppress(queue.Empty):
            while len(problems) < len(asked):
                answer = self._answers.get(timeout=max(0, deadline - time.monotonic()))
                if answer["survey"] == number:
                    problems[answer["outbox"]] = answer["problems"]
        return [problems.get(b, [""] * len(own)) for b, own in zip(outboxes, calls, strict=True)]

"""An elastic job on Ray, which takes free slots on nodes as they come, and drops those that go."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from roundel._limits import MAX_RANKS
from roundel_launcher.api import caller
from roundel_launcher.api.cluster_job import ClusterJob, Elasticity
from roundel_launcher.api.ray.fixed import WORKER
from roundel_launcher.backends.ray import node
from roundel_launcher.backends.ray.calls import pickle_call
from roundel_launcher.backends.tls import new_credentials
from roundel_launcher.common.text import log

POLL_SECONDS = 0.5
# An actor that is still pending after this probably waits for resources, so other nodes are tried.
PENDING_SECONDS = 10.0
# Returns each host's slots. A host is a node's address, name or id.
Discover = Callable[[], Mapping[str, int]]


def run(
    prepare: Callable[[], object],
    resources: node.Resources,
    elasticity: Elasticity,
    variables: Mapping[str, str],
    discover: Discover | None,
    function: Callable[[], Any],
    callbacks: Sequence[Callable[[Any], object]],
) -> list[Any]:
    """Each worker calls `prepare`, and then `function`."""

    def work() -> Any:
        prepare()
        return function()

    def on_log(info: object) -> None:
        for callback in callbacks:
            callback(info)

    parser = caller.OutputParser(None, on_log=on_log)
    job = ClusterJob(parser, variables, resources.cpus)
    max_ranks = elasticity.max_ranks or MAX_RANKS
    with NodeTracker(job, resources, max_ranks, ray.put(pickle_call(work)), discover) as tracker:
        tracker.has_first_hosts.wait()  # Or the launcher would log that it lacks hosts.
        status = job.run(WORKER, elasticity.min_ranks, elasticity)
    if tracker.error and status:
        raise RuntimeError(f"the job cannot get Ray actors: {tracker.error}") from tracker.error
    return caller.elastic_results(status, parser)


class _Pending(NamedTuple):
    actor: node.Actor
    facts: node.Future
    since: float

    def is_starting(self) -> bool:
        return time.monotonic() - self.since < PENDING_SECONDS


@dataclass
class _NodeState:
    host: node.RayNode
    pending: list[_Pending] = field(default_factory=list)

    def release(self) -> None:
        for actor in (*self.host.actors, *(each.actor for each in self.pending)):
            node.kill(actor)


class NodeTracker:
    """A thread that starts an actor for each slot, and gives the job those that are up."""

    def __init__(
        self,
        job: ClusterJob,
        resources: node.Resources,
        max_ranks: int,
        call: object,
        discover: Discover | None,
    ) -> None:
        # The error that made the tracker end the job.
        self.error: Exception | None = None
        # Set once the first actors are up, or PENDING_SECONDS have passed.
        self.has_first_hosts = threading.Event()
        self._job = job
        self._resources = resources
        self._max_ranks = max_ranks
        self._call = call
        self._discover = discover
        self._discovered: Mapping[str, int] | None = None
        self._driver_credentials, self._actor_credentials = new_credentials()
        self._states: dict[str, _NodeState] = {}
        # A name is never used again, since the launcher may not have noticed its host's loss yet.
        self._names: set[str] = set()
        self._broken_nodes: set[str] = set()
        self._warned: set[str] = set()
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)

    def __enter__(self) -> "NodeTracker":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopped.set()
        self._thread.join(PENDING_SECONDS)
        for state in list(self._states.values()):
            state.release()

    def _poll(self) -> None:
        try:
            while not self._is_stopped.is_set():
                self._update()
                self._is_stopped.wait(POLL_SECONDS)
        except Exception as error:
            self.error = error
            self._job.interrupt()
            self.has_first_hosts.set()

    def _update(self) -> None:
        if not ray.is_initialized():
            raise ConnectionError("Ray was shut down")
        nodes = {each["NodeID"]: each for each in ray.nodes() if each["Alive"]}
        capacities = self._capacities(nodes) | dict.fromkeys(self._broken_nodes, 0)
        for node_id, state in list(self._states.items()):
            self._add_started_actors(node_id, state)
            is_unused = not capacities.get(node_id) and state.host.name not in self._job.connected
            if state.host.loss or is_unused:
                self._states.pop(node_id).release()
        self._start_actors(nodes, capacities)
        self._job.list_hosts(
            {
                state.host: min(state.host.slots, capacities.get(node_id, 0))
                for node_id, state in self._states.items()
            }
        )
        if not any(each.is_starting() for s in self._states.values() for each in s.pending):
            self.has_first_hosts.set()

    def _capacities(self, nodes: Mapping[str, Any]) -> dict[str, int]:
        """How many ranks each node may have."""
        needs = self._resources.bundle().items()
        capacities = {
            # Ray counts in steps of 0.0001, whereas 1 // 0.1 is 9.
            node_id: min(math.floor(each["Resources"].get(k, 0) / v + 1e-6) for k, v in needs)
            for node_id, each in nodes.items()
        }
        if self._discover is None:
            return capacities
        try:
            self._discovered = dict(self._discover())
        except Exception as error:
            if self._discovered is None:
                raise
            self._warn(f"the discovery is ignored until it works: {error!r}")
        listed = self._discovered or {}
        keys = "NodeID", "NodeManagerAddress", "NodeManagerHostname"
        for name in listed.keys() - {each[key] for each in nodes.values() for key in keys}:
            self._warn(f"the discovery lists {name}, which is not a live node of the cluster")
        return {
            node_id: min(capacities[node_id], max(listed.get(each[key], 0) for key in keys))
            for node_id, each in nodes.items()
        }

    def _add_started_actors(self, node_id: str, state: _NodeState) -> None:
        """Actors that start together are added together, so that each sees all their GPUs."""
        if any(each.is_starting() and not each.facts.done() for each in state.pending):
            return
        done = [each for each in state.pending if each.facts.done()]
        for error in filter(None, (each.facts.exception() for each in done)):
            is_setup = isinstance(error, ray.exceptions.RuntimeEnvSetupError)
            if is_setup or getattr(error, "actor_init_failed", False):
                if not self._job.ever_connected:
                    raise error
                self._broken_nodes.add(node_id)
                self._warn(f"{state.host.name} cannot start an actor: {node.cause_of(error)}")
            state.host.lose_actor(error)
        if done and not state.host.loss:
            state.host.add([(each.actor, each.facts.result()) for each in done], self._call)
            state.pending = [each for each in state.pending if each not in done]

    def _start_actors(self, nodes: Mapping[str, Any], capacities: Mapping[str, int]) -> None:
        now = time.monotonic()
        # The launcher disconnects from a host that it has blacklisted, and then needs another.
        blacklisted = self._job.ever_connected - self._job.connected
        wanted = self._max_ranks
        for node_id, state in self._states.items():
            if state.host.name not in blacklisted:
                wanted -= min(state.host.slots, capacities.get(node_id, 0))
        for state in self._states.values():
            while wanted <= 0 and state.pending:
                node.kill(state.pending.pop().actor)
        wanted -= sum(p.is_starting() for s in self._states.values() for p in s.pending)
        for node_id, capacity in capacities.items():
            if node_id not in self._states and capacity and wanted > 0:
                host = node.RayNode(
                    nodes[node_id]["NodeManagerHostname"], self._names, self._driver_credentials
                )
                self._names.add(host.name)
                self._states[node_id] = _NodeState(host)
            if (own := self._states.get(node_id)) and own.host.name not in blacklisted:
                for _ in range(
                    min(wanted, min(capacity, self._max_ranks) - own.host.slots - len(own.pending))
                ):
                    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
                    actor = node.start_actor(self._resources, strategy, self._actor_credentials)
                    own.pending.append(_Pending(actor, node.submit(actor.describe), now))
                    wanted -= 1

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log(text)

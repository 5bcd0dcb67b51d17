"""A job on Ray whose ranks persist between calls."""

import atexit
import concurrent.futures
import contextlib
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from roundel_launcher.api import caller
from roundel_launcher.api.cluster_job import ClusterJob
from roundel_launcher.api.ray.placement import Placement, start_actors
from roundel_launcher.backends.cluster import OWN_PYTHON
from roundel_launcher.backends.ray import node
from roundel_launcher.backends.ray.calls import PickledCall
from roundel_launcher.backends.tls import new_credentials

WORKER = [OWN_PYTHON, "-m", "roundel_launcher.api.ray.worker"]
# How long idle ranks have to exit at `shutdown`.
EXIT_TIMEOUT = 30.0
# How long the actors have to fail unfinished calls with the job's summary.
FAIL_TIMEOUT = 5.0


class FixedJob:
    """A thread runs the launcher, and releases the actors and placement group when it exits."""

    def __init__(self, placement: Placement, variables: Mapping[str, str]) -> None:
        self._parser = caller.OutputParser(None)
        self._job = ClusterJob(self._parser, variables, placement.resources.cpus)
        self._error: Exception = RuntimeError("the executor was shut down")
        # If so, `_error` says why, and the launcher's summary is not the cause.
        self._is_ended_by_caller = False
        self._has_launcher_exited = False
        # Whether some call's results have not been awaited.
        self._may_be_busy = False
        # Calls from several threads must reach all ranks in the same order.
        self._submit_lock = threading.Lock()
        self._first_exit = threading.Lock()
        self._is_over = threading.Event()
        # In the order of their ranks.
        self.actors: list[node.Actor] = []
        with contextlib.ExitStack() as cleanup:
            driver_credentials, actor_credentials = new_credentials()
            by_node: dict[str, list[Any]] = {}
            for actor, facts in start_actors(placement, actor_credentials, cleanup):
                by_node.setdefault(facts.node_id, []).append((actor, facts))
            nodes: dict[str, node.RayNode] = {}
            for own in by_node.values():
                host = node.RayNode(
                    own[0][1].hostname, nodes, driver_credentials, self._on_rank_exit
                )
                host.add(own)
                nodes[host.name] = host
                self.actors += host.actors
            self._nodes = list(nodes.values())
            self._job.list_hosts({host: host.slots for host in self._nodes})
            atexit.register(self.shutdown)
            threading.Thread(target=self._run, args=[cleanup.pop_all()], daemon=True).start()

    def submit(self, call: PickledCall, ranks: slice = slice(None)) -> list[Any]:
        """Returns an ObjectRef for each rank."""
        if self._is_over.is_set():
            raise RuntimeError(f"the job has ended, so call start() again: {self._error}")
        shared = ray.put(call)
        with self._submit_lock:
            self._may_be_busy = True
            return [actor.call.remote(shared) for actor in self.actors[ranks]]

    def results(self, references: Sequence[Any]) -> list[Any]:
        try:
            try:
                values = list(ray.get(references))
                if len(values) == len(self.actors):
                    self._may_be_busy = False
                return values
            except ray.exceptions.RayActorError:
                self._is_over.wait()
            except ray.exceptions.RayTaskError as error:
                # An actor fails calls once the job is over. If Ray itself has failed this one, as
                # when its object store is full, the ranks are out of step and must be ended.
                if not self._has_launcher_exited:
                    self._end_with(RuntimeError(f"Ray could not deliver a call: {error}"))
                self._is_over.wait()
        except KeyboardInterrupt:
            self._end_with(RuntimeError("the call was interrupted"))
            self._is_over.wait()
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(references, timeout=0)  # Ray logs each error that nobody has fetched.
            raise
        raise self._error

    def has_ended(self) -> bool:
        return self._is_over.is_set()

    def finish(self) -> None:
        """End the job after the calls that have been submitted. It does not wait."""
        for actor in self.actors:
            node.submit(actor.finish_after_calls)

    def shutdown(self) -> None:
        """End the job now, and wait for that. Ranks that are in a call get SIGINT."""
        self._is_ended_by_caller = True
        if not self._is_over.is_set() and self._are_idle():
            self.finish()
            self._is_over.wait(EXIT_TIMEOUT)
        self._job.interrupt()
        self._is_over.wait()

    def _end_with(self, error: Exception) -> None:
        self._error, self._is_ended_by_caller = error, True
        self._job.interrupt()

    def _are_idle(self) -> bool:
        if not self._may_be_busy:
            return True
        queued = [node.submit(actor.wait_for_calls) for actor in self.actors]
        return not concurrent.futures.wait(queued, timeout=1).not_done

    def _on_rank_exit(self) -> None:
        """The job is over. Idle ranks would otherwise wait until the launcher ends them."""
        if self._first_exit.acquire(blocking=False):
            for actor in self.actors:
                node.submit(actor.finish)

    def _run(self, cleanup: contextlib.ExitStack) -> None:
        try:
            with cleanup:
                try:
                    status = self._job.run(WORKER, len(self.actors))
                    if not self._is_ended_by_caller:
                        self._error = self._error_of(status)
                except Exception as error:
                    self._error = error
                self._has_launcher_exited = True
                self._fail_calls()
        finally:
            atexit.unregister(self.shutdown)
            self._is_over.set()

    def _error_of(self, status: int) -> Exception:
        if status:
            outcomes, notices = self._parser.inbox.outcomes, self._parser.notices
            return caller.error_of(status, 0, outcomes, notices, has_summary=True)
        losses = [f"{host.name}: {host.loss}" for host in self._nodes if host.loss]
        reason = "; ".join(losses) or "a rank exited with status 0 in the middle of a call"
        return RuntimeError(f"the job failed: {reason}")

    def _fail_calls(self) -> None:
        """Killing the actors first would leave `run_remote`'s results with no cause."""
        for actor in self.actors:
            node.submit(actor.fail_calls, str(self._error))
        queued = [node.submit(actor.wait_for_calls) for actor in self.actors]
        concurrent.futures.wait(queued, FAIL_TIMEOUT)

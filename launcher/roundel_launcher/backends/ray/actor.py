"""The Ray actor that holds one rank's resources, and passes calls to the rank's process.

The first actor on each node also runs the node's agent, which starts the ranks.
"""

import contextlib
import json
import multiprocessing.connection
import queue
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import ray

from roundel_launcher.agent import local_socket
from roundel_launcher.backends.cluster import run_agent
from roundel_launcher.backends.ray import calls
from roundel_launcher.backends.tls import Credentials, TlsConnection

# Tells a rank how its actor's socket is named: this prefix, and then its slot.
SOCKET_VARIABLE = "_ROUNDEL_RAY_ACTORS"
# Methods run one by one in the order of their calls, except those in this concurrency group.
CONCURRENCY_GROUPS = {"control": 16}
Method = TypeVar("Method")


def _control(method: Method) -> Method:
    return cast(Method, ray.method(concurrency_group="control")(method))


@dataclass(frozen=True)
class ActorFacts:
    node_id: str
    hostname: str
    gpus: list[str]


class RankActor:
    def __init__(self, credentials: Credentials) -> None:
        credentials.check_version()
        self._credentials = credentials
        self._agents: dict[str, socket.socket] = {}
        # An empty call tells the rank to exit.
        self._calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[bytes | str] = queue.SimpleQueue()
        self._has_rank_exited = threading.Event()

    def describe(self) -> ActorFacts:
        context = ray.get_runtime_context()
        gpus = context.get_accelerator_ids().get("GPU", [])
        return ActorFacts(context.get_node_id(), socket.gethostname(), gpus)

    @_control
    def listen(self, name: str, gpus: list[str], elastic_call: calls.PickledCall | None) -> None:
        """In an elastic job, each worker that starts in this slot gets `elastic_call`."""
        context = ray.get_runtime_context()
        # With these, the rank's first call of a Ray function connects it to this cluster.
        variables = {
            "RAY_ADDRESS": context.gcs_address,
            "RAY_NAMESPACE": context.namespace,
            "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": dict(context.runtime_env)}),
        }
        if gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        listener = local_socket.listen(name, socket.SOCK_STREAM)
        _in_background(self._accept, listener, variables, elastic_call and elastic_call.for_rank())

    def call(self, call: calls.PickledCall) -> calls.PickledResult:
        self._calls.put(call.for_rank())
        if isinstance(result := self._results.get(), str):
            self._results.put(result)  # For the calls that are queued behind this one.
            raise RuntimeError(result)
        return calls.PickledResult(result)

    def execute(self, function: Callable[[Any], Any]) -> calls.PickledResult:
        """Call `function(executable)` on this actor's rank."""
        return self.call(calls.pickle_call(calls.call_with_executable, [function]))

    @_control
    def finish(self) -> None:
        """Let the rank exit once it is idle, even if more calls are queued."""
        self._calls.put(b"")

    def finish_after_calls(self) -> None:
        self.finish()

    def wait_for_calls(self) -> None:
        """It runs in order, so it returns once all earlier calls have."""

    @_control
    def fail_calls(self, summary: str) -> None:
        self._results.put(summary)

    @_control
    def wait_for_exit(self) -> None:
        """Returns when the rank exits, but never in an elastic job, where ranks are replaced."""
        self._has_rank_exited.wait()

    @_control
    def start_agent(self, agent: str) -> None:
        """`recv`, `sendall` and `hang_up` then carry the bytes of its TLS connection."""
        self._agents[agent], far_end = socket.socketpair()
        _in_background(lambda: run_agent(TlsConnection(far_end, self._credentials)))

    @_control
    def recv(self, agent: str, size: int) -> bytes:
        with contextlib.suppress(KeyError, OSError):
            return self._agents[agent].recv(size)
        return b""

    @_control
    def sendall(self, agent: str, data: bytes) -> None:
        with contextlib.suppress(KeyError, OSError):
            self._agents[agent].sendall(data)

    @_control
    def hang_up(self, agent: str) -> None:
        with contextlib.suppress(KeyError, OSError), self._agents.pop(agent) as near_end:
            near_end.shutdown(socket.SHUT_RDWR)

    def _accept(
        self, listener: socket.socket, variables: dict[str, str], call: bytes | None
    ) -> None:
        while True:
            rank = multiprocessing.connection.Connection(local_socket.accept(listener)[0].detach())
            with contextlib.suppress(OSError, EOFError), rank:
                rank.send(variables)
                if call:
                    rank.send_bytes(call)
                    continue
                _in_background(self._send_calls, rank)
                while True:
                    self._results.put(rank.recv_bytes())
            if not call:
                self._has_rank_exited.set()

    def _send_calls(self, rank: "multiprocessing.connection.Connection[Any, Any]") -> None:
        with contextlib.suppress(OSError):
            while True:
                rank.send_bytes(self._calls.get())


def _in_background(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()

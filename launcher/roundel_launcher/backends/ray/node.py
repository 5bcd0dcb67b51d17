"""The driver's side of a Ray node: its actors, and the connection to its agent through them."""

import concurrent.futures
import contextlib
import secrets
import threading
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import ray

from roundel_launcher.backends.cluster import ClusterHost
from roundel_launcher.backends.connection import ConnectionChannel
from roundel_launcher.backends.ray.actor import (
    CONCURRENCY_GROUPS,
    SOCKET_VARIABLE,
    ActorFacts,
    RankActor,
)
from roundel_launcher.backends.tls import Credentials, TlsConnection

Actor = Any
Future = concurrent.futures.Future[Any]


@dataclass(frozen=True)
class Resources:
    """Of one rank."""

    cpus: float
    gpus: float

    def bundle(self, ranks: int = 1) -> dict[str, float]:
        amounts = {"CPU": self.cpus * ranks, "GPU": self.gpus * ranks}
        return {name: amount for name, amount in amounts.items() if amount}


def start_actor(resources: Resources, strategy: object, credentials: Credentials) -> Actor:
    remote_class = ray.remote(concurrency_groups=CONCURRENCY_GROUPS)(RankActor)
    return remote_class.options(
        num_cpus=resources.cpus, num_gpus=resources.gpus, scheduling_strategy=strategy
    ).remote(credentials)


def submit(method: Any, *arguments: object) -> Future:
    """Call an actor's method from any thread, even while the program calls `ray.shutdown`.

    After that, a call would start a new cluster, and a `ray.get` in progress may crash.
    """
    if ray.is_initialized():
        # For an actor from before the last `ray.init`, Ray raises a plain Exception.
        with contextlib.suppress(Exception):
            future: Future = method.remote(*arguments).future()
            return future
    future = concurrent.futures.Future()
    future.set_exception(ConnectionError("Ray was shut down"))
    return future


def result_of(future: Future) -> Any:
    while not concurrent.futures.wait([future], timeout=1).done:
        if not ray.is_initialized():
            raise ConnectionError("Ray was shut down")
    return future.result()


def kill(actor: Actor) -> None:
    if ray.is_initialized():
        # The ValueError is for an actor from before the last `ray.init`.
        with contextlib.suppress(ray.exceptions.RayError, ValueError):
            ray.kill(actor)


def cause_of(error: BaseException) -> str:
    """Ray's messages start with a general line and the actor's ids, and end with the cause."""
    if isinstance(error, ray.exceptions.ActorUnavailableError):
        return "Ray cannot reach it; its process or node has died, or the network has failed"
    if "its owner has died" in str(error):  # The owner is this process, which lives.
        return "Ray was shut down"
    lines = [line for line in str(error).splitlines() if line and not line[0].isspace()]
    return lines[-1] if lines else repr(error)


class RayNode(ClusterHost):
    """It is lost if any of its actors dies. `on_rank_exit` is called when a rank has exited."""

    def __init__(
        self,
        hostname: str,
        taken_names: Container[str],
        credentials: Credentials,
        on_rank_exit: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(hostname, taken_names)
        self.actors: list[Actor] = []
        self.variables[SOCKET_VARIABLE] = f"roundel-ray-{secrets.token_hex(12)}-"
        self._gpus: list[str] = []
        self._credentials = credentials
        self._on_rank_exit = on_rank_exit

    @property
    def slots(self) -> int:
        return len(self.actors)

    def add(self, actors: list[tuple[Actor, ActorFacts]], elastic_call: object = None) -> None:
        """Their ranks see the GPUs of all actors so far, in the order of the slots."""
        gpus = [*self._gpus, *(gpu for _, facts in actors for gpu in facts.gpus)]
        self._gpus = list(dict.fromkeys(gpus))  # Ranks may have fractions of one GPU.
        listening = []
        for slot, (actor, _) in enumerate(actors, self.slots):
            name = f"{self.variables[SOCKET_VARIABLE]}{slot}"
            listening.append(submit(actor.listen, name, self._gpus, elastic_call))
        exits = [submit(actor.wait_for_exit) for actor, _ in actors]
        threading.Thread(target=self._watch, args=[exits], daemon=True).start()
        try:
            for future in listening:
                result_of(future)
        except Exception as error:
            self.lose_actor(error)
        self.actors += [actor for actor, _ in actors]

    def lose_actor(self, error: BaseException) -> None:
        self.lose(f"a Ray actor there was lost: {cause_of(error)}")

    def _watch(self, exits: list[Future]) -> None:
        for future in concurrent.futures.as_completed(exits):
            if error := future.exception():
                self.lose_actor(error)
            self._on_rank_exit()

    def _start_agent(self) -> ConnectionChannel:
        connection = TlsConnection(_ActorTransport(self), self._credentials)
        return ConnectionChannel(connection, "its Ray actor closed the connection")


class _ActorTransport:
    """Carries bytes in calls to a node's first actor, so that nothing listens on a port."""

    def __init__(self, node: RayNode) -> None:
        self._node = node
        self._actor = node.actors[0]
        self._agent = secrets.token_hex(8)
        self._is_open = True
        self._call(self._actor.start_agent)

    def recv(self, size: int, /) -> bytes:
        return bytes(self._call(self._actor.recv, size))

    def sendall(self, data: bytes, /) -> None:
        self._call(self._actor.sendall, data)

    def shutdown(self, how: int, /) -> None:
        self.close()

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            submit(self._actor.hang_up, self._agent)

    def _call(self, method: Any, *arguments: object) -> Any:
        future = submit(method, self._agent, *arguments)
        # A node that is cut off answers nothing, not even `hang_up`.
        while not concurrent.futures.wait([future], timeout=0.25).done:
            if not self._is_open:
                raise ConnectionError("the connection is closed")
            if not ray.is_initialized():
                self._node.lose("Ray was shut down")
                raise ConnectionError(self._node.loss)
        if error := future.exception():
            self._node.lose_actor(error)
            raise ConnectionError(self._node.loss)
        return future.result()

"""What each rank on Ray runs: the calls that its actor passes on."""

import multiprocessing.connection
import os
import sys

from ray import cloudpickle

from roundel.ray import ray_logger
from roundel_launcher.agent import local_socket
from roundel_launcher.api.messages import Outcome
from roundel_launcher.api.worker import Reporter, pickle_result
from roundel_launcher.backends.ray.actor import SOCKET_VARIABLE
from roundel_launcher.backends.ray.calls import run_call

# They describe the actor's process. A rank that connects to Ray is a driver of its own.
ACTOR_VARIABLES = ("RAY_JOB_ID", "RAY_RAYLET_PID")


def main(mark: str) -> None:
    reporter = Reporter(mark)
    del sys.argv[1:]
    with reporter.sending_errors():
        is_elastic = "ROUNDEL_ELASTIC" in os.environ
        slot = os.environ["ROUNDEL_SLOT" if is_elastic else "HOROVOD_LOCAL_RANK"]
        stream = local_socket.connect(os.environ.pop(SOCKET_VARIABLE) + slot)
        # The actor takes the end of this connection for the rank's exit. So a forked child closes
        # it, and this process leaves that to the kernel.
        actor = multiprocessing.connection.Connection(stream.detach())
        os.register_at_fork(after_in_child=actor.close)
        for name in ACTOR_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(actor.recv())
        if is_elastic:
            ray_logger._send = lambda info: reporter.send(
                Outcome(cloudpickle.dumps(info), is_log=True)
            )
            reporter.send_result(pickle_result(run_call(actor.recv_bytes()), cloudpickle.dumps))
            return
        while call := _next_call(actor):
            result = pickle_result(run_call(call), cloudpickle.dumps)
            actor.send_bytes(result)
            del call, result  # They may be large, and the next call may be hours away.


def _next_call(actor: "multiprocessing.connection.Connection[object, object]") -> bytes:
    """Empty at the end. If the actor has died, the driver reports that with the cause."""
    try:
        return actor.recv_bytes()
    except (EOFError, OSError):
        return b""


if __name__ == "__main__":
    main(*sys.argv[1:])

"""usage: kill_random_rank.py SIGNAL [ROUNDS]

Forks jobs of three ranks that repeat one collective, and signals a rank of each at a random moment.
Prints a line of JSON for each job, with the survivors' errors and how long they took to get them.
"""

import json
import multiprocessing
import os
import random
import secrets
import signal
import sys
import time

import numpy as np

import roundel.numpy as rd

RANKS = 3


def pass_on(data):
    handle = rd.send_async(data, (rd.rank() + 1) % RANKS)
    rd.receive(np.empty_like(data), (rd.rank() - 1) % RANKS)
    rd.synchronize(handle)


COLLECTIVES = {
    "allreduce": rd.allreduce,
    "allgather": rd.allgather,
    "broadcast": lambda data: rd.broadcast(data, 0),
    "alltoall": rd.alltoall,
    "reducescatter": rd.reducescatter,
    "reduce": lambda data: rd.reduce(data, 1),
    "gather": lambda data: rd.gather(data, 2),
    "scatter": lambda data: rd.scatter(data, 0),
    "barrier": lambda _: rd.barrier(),
    "send": pass_on,
}
# The transport, and each rank's host.
LAYOUTS = [("shm", "aaa"), ("tcp", "aaa"), ("tcp", "aab")]


def work(variables, collective, size, pipe):
    os.environ.update(variables)
    rd.init()
    data = np.ones(size, np.float32)
    COLLECTIVES[collective](data)
    pipe.send("running")
    try:
        while True:
            COLLECTIVES[collective](data)
    except rd.RoundelInternalError as error:
        pipe.send((str(error), time.monotonic()))


def receive(pipe):
    assert pipe.poll(60), "a rank hangs"
    return pipe.recv()


def signal_one_rank(collective, layout, number, rng):
    """Start a job and signal a rank. Return a function that collects the outcome."""
    transport, hosts = layout
    job = {
        "ROUNDEL_SIZE": str(RANKS),
        "ROUNDEL_RENDEZVOUS": secrets.token_hex(),
        "ROUNDEL_SECRET": secrets.token_hex(),
        "ROUNDEL_TRANSPORT": transport,
        "ROUNDEL_PEER_TIMEOUT": "2" if number == signal.SIGSTOP else "30",
    }
    size = RANKS * rng.choice([1, 1000, 200_000])
    ranks, pipes = [], []
    for rank in range(RANKS):
        variables = job | {"ROUNDEL_RANK": str(rank), "ROUNDEL_HOST_ID": hosts[rank]}
        ours, theirs = multiprocessing.Pipe()
        ranks.append(FORK.Process(target=work, args=(variables, collective, size, theirs)))
        ranks[-1].start()
        pipes.append(ours)
    for pipe in pipes:
        receive(pipe)
    time.sleep(rng.uniform(0, 0.01))
    victim = rng.randrange(RANKS)
    os.kill(ranks[victim].pid, number)
    signalled_at = time.monotonic()

    def outcome():
        answers = [receive(pipe) for pipe in pipes if pipe is not pipes[victim]]
        return {
            "collective": collective,
            "layout": layout,
            "victim": victim,
            "pid": ranks[victim].pid,
            "errors": [error for error, _ in answers],
            "seconds": max(when for _, when in answers) - signalled_at,
        }

    return outcome


FORK = multiprocessing.get_context("fork")

if __name__ == "__main__":
    for seed in range(int(sys.argv[2]) if sys.argv[2:] else 1):
        rng = random.Random(seed)
        try:
            outcomes = [
                signal_one_rank(collective, layout, signal.Signals[sys.argv[1]], rng)
                for collective in COLLECTIVES
                for layout in rng.sample(LAYOUTS, 2)
            ]
            for outcome in outcomes:
                print(json.dumps(outcome()), flush=True)
        finally:
            for child in multiprocessing.active_children():
                child.kill()

"""Jobs that run until a test ends them, for the commands that watch a job."""

import contextlib
import time

from harness import started_script
from roundel import _core
from roundel_launcher.commands.live import client

# The rank that SLOW names takes 50 ms for a step, and the others none.
ENDLESS = """
import itertools, os, time, numpy as np, roundel.numpy as rd
from roundel import _core
rd.init()
for step in itertools.count():
    time.sleep(0.05 if str(rd.rank()) in os.environ["SLOW"].split() else 0)
    rd.allreduce(np.ones(1000), name="fc.\\x1b[2Jweight")
    _core.count_step(rd)
    if step == 10 and rd.rank() == 0:
        print("job", _core.job_id(), flush=True)
"""


@contextlib.contextmanager
def endless_job(ranks, slow, *flags, **variables):
    """Yield the job's id, once it has made some steps."""
    env = {"SLOW": slow, "ROUNDEL_PEER_TIMEOUT": "0"} | variables  # A test may freeze a rank.
    with started_script(ranks, ENDLESS, "--no-mpi", *flags, env=env, timeout=150) as launcher:
        line = launcher.stdout.readline()
        assert line, launcher.stderr.read()
        yield line.split()[-1]


def eventually(attempt, seconds=60):
    """Repeat until no assertion fails, and return the result. On a busy machine, ranks are late."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return attempt()
        except (AssertionError, OSError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def counters_of(job):
    """Every rank's answer to `roundel top`."""

    def ask():
        (answer,) = client.query_counters(job)
        assert all(rank["answered"] for rank in answer["ranks"])
        return answer["ranks"]

    return eventually(ask)


def own_counter(key):
    """On a rank: one of its own counters."""

    def ask():
        (job,) = client.query_counters(_core.job_id())
        assert job["ranks"][_core.rank()]["answered"]
        return job["ranks"][_core.rank()][key]

    return eventually(ask)

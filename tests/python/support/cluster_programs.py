"""What ranks run in the tests of Ray and Spark. Each function is nested, and so travels whole."""

import os
import signal
import time

import numpy as np

import roundel.numpy as rd
from roundel import elastic

STEPS = 30


def summing_for_ever(marker, raises_on=None, dies_on=None):
    """`marker` is made once all ranks are in the loop."""

    def function():
        rd.init()
        rd.barrier()
        marker.touch()
        if rd.rank() == raises_on:
            raise KeyError("no such label")
        if rd.rank() == dies_on:
            os.kill(os.getpid(), signal.SIGKILL)
        while True:
            rd.allreduce(np.ones(4))
            time.sleep(0.02)

    return function


def descending(on_step):
    """Elastic gradient descent, whose result does not depend on the ranks that it has had.

    After each commit, `on_step(state)` returns whether the job may go on to the next step.
    """

    @elastic.run
    def train(state):
        rows = np.random.default_rng(0).normal(size=(12, 3))
        while state.step < STEPS:
            state.commit()
            if rd.allreduce(np.array(int(on_step(state))), op=rd.Min) == 0:
                time.sleep(0.05)
                continue
            own = rows[rd.rank() :: rd.size()]
            gradient = rd.allreduce(own.T @ (own @ state.weights - 1), op=rd.Sum)
            state.weights = state.weights - 0.01 * gradient
            state.sizes = [*state.sizes, rd.size()]
            state.step += 1
        worker = int(os.environ["ROUNDEL_ELASTIC"])
        return {"rank": rd.rank(), "worker": worker, "weights": state.weights, "sizes": state.sizes}

    def function():
        rd.init()
        return train(elastic.ObjectState(step=0, weights=np.zeros(3), sizes=[]))

    return function


def assert_descended(results, size):
    rows, weights = np.random.default_rng(0).normal(size=(12, 3)), np.zeros(3)
    for _ in range(STEPS):
        weights -= 0.01 * rows.T @ (rows @ weights - 1)
    assert [result["rank"] for result in results] == list(range(size))
    for result in results:
        np.testing.assert_allclose(result["weights"], weights, rtol=1e-12)

"""The counters behind `roundel top`: steps, waits, and the straggler warning."""

import re
import time

import numpy as np
import pytest

import roundel.numpy as rd
from harness import on_ranks, run_on_ranks
from live_jobs import eventually, own_counter


@on_ranks(3, transports=("shm", "tcp"))
def test_waits_in_two_sets_count_once_and_while_they_last():
    subset = rd.add_process_set([0, 1])
    start, before = time.monotonic(), own_counter("peer_wait_seconds")

    def submit():
        return [
            rd.allreduce_async(np.ones(1), name="all"),
            rd.allreduce_async(np.ones(1), name="some", process_set=subset),
        ]

    def has_waited():
        assert own_counter("peer_wait_seconds") - before > 0.5

    if rd.rank() == 0:
        handles = submit()
        eventually(has_waited)
        assert own_counter("peer_wait_seconds") - before <= time.monotonic() - start
        rd.send(np.ones(1), 1)
    elif rd.rank() == 1:
        rd.receive(np.ones(1), 0)
        assert own_counter("peer_wait_seconds") - before > 0.25  # A blocking receive is a wait too.
        handles = submit()
    else:
        handles = [rd.allreduce_async(np.ones(1), name="all")]
    for handle in handles:
        rd.synchronize(handle)
    at_the_end = own_counter("peer_wait_seconds")
    time.sleep(0.01)
    assert own_counter("peer_wait_seconds") == at_the_end
    rd.barrier()


@on_ranks(2, transports=("shm",))
def test_a_receive_that_is_posted_early_is_no_wait():
    if rd.rank() == 0:
        before, handle = own_counter("peer_wait_seconds"), rd.receive_async(np.ones(1), 1)
        time.sleep(0.1)
        assert own_counter("peer_wait_seconds") == before
    rd.barrier()
    rd.synchronize(handle) if rd.rank() == 0 else rd.send(np.ones(1), 0)


@on_ranks(2, transports=("shm",))
@pytest.mark.parametrize("kind", ["distributed", "sharded", "plain", "subclass", "two"])
def test_each_turn_of_a_torch_loop_is_one_step(kind):
    import torch

    import roundel.torch as hvd

    class Subclass(torch.optim.SGD):
        def step(self):
            super().step()

    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    plain = torch.optim.SGD(layers.parameters(), 0.1)
    optimizers = {
        "distributed": lambda: [hvd.DistributedOptimizer(plain)],
        "sharded": lambda: [hvd.ShardedOptimizer(plain)],
        "plain": lambda: [plain],
        "subclass": lambda: [Subclass(layers.parameters(), 0.1)],
        "two": lambda: [
            hvd.DistributedOptimizer(torch.optim.SGD(each.parameters(), 0.1)) for each in layers
        ],
    }[kind]()
    for _ in range(5):
        layers(torch.ones(2)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert own_counter("steps") == 5
    rd.barrier()


def steps_with_slow_rank(rank, count):
    for _ in range(count):
        time.sleep(0.05 if rd.rank() == rank else 0)
        rd.allreduce(np.ones(4))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_lasting_straggler_is_named_once(tmp_path, transport):
    log = tmp_path / "log"

    def body():
        while not rd.broadcast_object("straggler" in log.read_text()):
            steps_with_slow_rank(1, 5)
        steps_with_slow_rank(1, 30)

    log.touch()
    settings = {"ROUNDEL_STRAGGLER_WARNING": "0.6", "ROUNDEL_TRANSPORT": transport}
    run_on_ranks(3, body, settings=settings | {"ROUNDEL_LOG_FILE": str(log)})
    (line,) = log.read_text().splitlines()
    assert re.search(r"rank 1 \(.*, pid \d+\) has been a straggler for 0.6 s or more", line)


def test_a_straggler_in_one_process_set_does_not_implicate_another(tmp_path):
    log = tmp_path / "log"

    def body():
        sets = [rd.add_process_set(ranks) for ranks in ([0, 1, 2], [3])]
        own = sets[rd.rank() // 3]
        is_named = np.zeros(1)
        while not rd.allreduce(is_named, process_set=own)[0]:
            time.sleep(0.05 if rd.rank() in (1, 3) else 0)
            is_named[0] = "straggler" in log.read_text()
        rd.barrier()

    log.touch()
    settings = {"ROUNDEL_STRAGGLER_WARNING": "0.6", "ROUNDEL_LOG_FILE": str(log)}
    run_on_ranks(4, body, settings=settings)
    assert re.search(r"warning: rank 1 \([^)]*\) has been a straggler", log.read_text())


def test_one_long_wait_makes_no_straggler():
    def body():
        for _ in range(2):
            rd.barrier()
        time.sleep(1.5 if rd.rank() == 0 else 0)
        rd.barrier()

    output = run_on_ranks(3, body, settings={"ROUNDEL_STRAGGLER_WARNING": "0.6"})
    assert "straggler" not in output

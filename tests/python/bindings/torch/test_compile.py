"""The blocking collectives under torch.compile, compared with the same calls run eagerly."""

import os
import sys

import pytest
import torch

import roundel.torch as hvd
from harness import assert_succeeded, needs_mpi, on_ranks, run_command

needs_effects = pytest.mark.skipif(
    torch.__version__ < "2.10", reason="this PyTorch cannot keep an operator's order"
)
# Inductor takes minutes, so it runs only on request.
BACKEND = os.environ.get("TEST_COMPILE_BACKEND", "aot_eager")


def compiled(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, **{"backend": BACKEND, "fullgraph": True} | options)


def random(*shape, seed=0):
    generator = torch.Generator().manual_seed(100 * seed + hvd.rank())
    return torch.randn(shape, generator=generator)


def outcome(function, tensors, has_gradients):
    """The results, the inputs afterwards, their gradients, and the operations that it took."""
    inputs = [tensor.clone().requires_grad_(has_gradients) for tensor in tensors]
    before = hvd.stats()["operations"]
    results = function(*inputs)
    if has_gradients:
        outputs = [result for result in results if result.requires_grad]
        sum((each * random(*each.shape, seed=9)).sum() for each in outputs).backward()
    gradients = [tensor.grad for tensor in inputs]
    return results, inputs, gradients, hvd.stats()["operations"] - before


def assert_same_as_eager(function, *inputs, has_gradients=False, **options):
    """Each of `inputs` is one call's tensors. In the end, only rank 0 runs the compiled form."""
    fast = compiled(function, **options)
    for tensors in inputs:
        expected = outcome(function, tensors, has_gradients)
        for each in fast, fast if hvd.rank() == 0 else function:
            torch.testing.assert_close(outcome(each, tensors, has_gradients), expected)


@needs_effects
@on_ranks(2, transports=["shm"])
def test_reductions_and_their_gradients():
    def function(x, y):
        factors = {"prescale_factor": 2, "postscale_factor": 0.25}
        return [
            hvd.allreduce(x.sin(), name="x", op=hvd.Sum, **factors) / hvd.size(),
            hvd.allreduce(x.T).T.view(-1),
            hvd.allreduce(y.double(), compression=hvd.Compression.fp16),
            *hvd.grouped_allreduce([x, y.sum(), (y > 0).int()], op=hvd.Max),
            hvd.reducescatter(x, op=hvd.Sum, **factors),
            *hvd.grouped_reducescatter([x, y], op=hvd.Product),
            hvd.broadcast(y, 1, name="y"),
        ]

    assert_same_as_eager(function, [random(3, 2), random(4)], has_gradients=True)


@needs_effects
@on_ranks(2, transports=["shm"])
def test_row_counts_that_depend_on_the_other_ranks():
    def function(x, y):
        rows, received = hvd.alltoall(x, [hvd.rank(), 1], name="x")
        gathered = hvd.allgather(x.cos())
        return [
            rows * 2,
            received,
            hvd.alltoall(y, received.clamp(max=1))[0],
            hvd.alltoall(y),
            gathered @ y.T,
            hvd.reducescatter(gathered),
            hvd.broadcast(gathered.T, 0),
            *hvd.grouped_allgather([y.sum(), x[: 2 * hvd.rank()]], name="group"),
        ]

    # Only rank 1's shapes change, so the same graph on rank 0 must take other row counts.
    inputs = [[random(2 + extra * hvd.rank(), 3), random(4, 3)] for extra in (1, 4)]
    assert_same_as_eager(function, *inputs, has_gradients=True, dynamic=True)


@needs_effects
@on_ranks(2, transports=["shm"])
def test_collectives_in_place_and_without_gradients():
    def function(x, y):
        hvd.allreduce_(x[1:], op=hvd.Sum, prescale_factor=3.0)
        doubled = x * 2
        hvd.grouped_allreduce_([doubled, y], average=False)
        hvd.reduce_(x.add_(hvd.rank()), 1, op=hvd.Max)
        hvd.grouped_broadcast_([hvd.broadcast_(y.mul_(hvd.rank() + 2), 1)[0], doubled], 0)
        hvd.barrier()
        hvd.send(x, 1) if hvd.rank() == 0 else hvd.receive(doubled, 0)
        scattered = hvd.scatter(x, 1), hvd.scatter(x, 0, torch.tensor([1, 3]))
        return doubled, hvd.reduce(x, 0), hvd.gather(x, 1), *scattered

    assert_same_as_eager(function, [random(4, 3), random(2, 2)])


@needs_effects
@on_ranks(2, transports=["shm"])
def test_an_in_place_collective_is_invisible_to_the_gradient():
    def function(x):
        hvd.allreduce_(x)
        return [hvd.allreduce_(x * 3, op=hvd.Sum).sin()]

    assert_same_as_eager(function, [random(3)], has_gradients=True)


@needs_effects
@on_ranks(2, transports=["shm"])
def test_no_collective_is_dropped_merged_folded_or_moved():
    def function(x):
        # Each rank uses another subset of the results, in another order.
        results = [hvd.allreduce(x), hvd.allreduce(x), hvd.allreduce(x[:2] + 1, op=hvd.Sum)]
        constant = hvd.allreduce(torch.tensor(1.0), op=hvd.Sum)
        return [results[2] * constant, results[0]] if hvd.rank() == 0 else [results[1]]

    assert_same_as_eager(function, [random(3)])


@needs_effects
@needs_mpi
@on_ranks(2, transports=["shm"], timeout=45)
def test_process_sets_and_a_new_job():
    def function(x, members):
        return hvd.reducescatter(x, op=hvd.Sum, process_set=members) + hvd.rank()

    fast, x = compiled(function), random(4)
    alone = [hvd.add_process_set([rank]) for rank in range(2)][hvd.rank()]
    for members in hvd.global_process_set, alone:
        assert torch.equal(fast(x, members), function(x, members))
    # As in an elastic job, the process gets another rank and size.
    rank = hvd.rank()
    hvd.shutdown()
    hvd.init([rank])
    assert torch.equal(fast(x, hvd.global_process_set), x)


@on_ranks(2, transports=["shm"])
def test_what_breaks_the_graph_still_works():
    def function(x):
        total = hvd.synchronize(hvd.allreduce_async(x.detach() * 2))
        return [hvd.allgather(hvd.allreduce(x + total)).sin()]

    assert_same_as_eager(function, [random(3)], has_gradients=True, fullgraph=False)
    wrong = compiled(lambda x: hvd.allreduce(x, op=True), fullgraph=False)
    with pytest.raises(ValueError, match="not a reduce op"):
        wrong(random(3))


def test_the_import_leaves_the_compiler_unloaded():
    source = "import sys, roundel.torch; assert 'torch._dynamo' not in sys.modules"
    assert_succeeded(run_command([sys.executable, "-c", source]))

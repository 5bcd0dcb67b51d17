"""The errors that DistributedOptimizer gives for a program's mistakes."""

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from loops import error_of, mlp, sgd, shm


@shm(2)
def test_ranks_that_disagree_get_errors():
    model = nn.Linear(4, 2 + hvd.rank(), dtype=torch.float64)
    first, second = (hvd.DistributedOptimizer(sgd(m), m.named_parameters()) for m in (model, mlp()))
    with pytest.raises(hvd.RoundelInternalError, match=r"bias|weight"):
        error_of(model)(0).backward()
    with pytest.raises(hvd.RoundelInternalError, match="steps 'optimizer"):
        (second if hvd.rank() else first).step()
    second.step()


@shm(3)
def test_wrapping_different_parameters_is_an_error():
    pair = hvd.add_process_set([0, 1])
    model = mlp()[: 3 - hvd.rank()]
    optimizer = hvd.DistributedOptimizer(sgd(model), process_set=pair)
    if pair.included():
        with pytest.raises(hvd.RoundelInternalError, match="wrapped different parameters"):
            optimizer.step()
    hvd.barrier()


@shm(2)
def test_bad_arguments():
    model = mlp()
    named, weight = list(model.named_parameters()), model[0].weight
    for message, options in [
        ("tuples", {"named_parameters": model.parameters()}),
        ("repeats", {"named_parameters": [("same", p) for _, p in named]}),
        ("lacks parameter 0", {"named_parameters": named[1:]}),
        ("backward_passes_per_step", {"backward_passes_per_step": 0}),
        ("backward_passes_per_step", {"backward_passes_per_step": 1.5}),
        ("needs op=Average", {"gradient_predivide_factor": 2, "op": hvd.Sum}),
        ("must be positive", {"gradient_predivide_factor": 0}),
        ("op must be", {"op": 6}),
        ("skip_nonfinite must be", {"skip_nonfinite": True}),
        ("skip_nonfinite must be", {"skip_nonfinite": -1}),
        ("cannot be used with op=Adasum", {"skip_nonfinite": 3, "op": hvd.Adasum}),
        ("compression", {"compression": "fp16"}),
        ("groups must be", {"groups": -1}),
        ("groups must be", {"groups": [weight]}),
        ("more than once", {"groups": [[weight], [weight]]}),
        ("sync must be", {"sync": "never"}),
        ("not registered", {"process_set": hvd.ProcessSet([0])}),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.DistributedOptimizer(sgd(model), **options)
    with pytest.raises(ValueError, match="not Sequential"):
        hvd.DistributedOptimizer(model)

"""Runs a training loop twice: under ShardedOptimizer, and in one process on the whole batch."""

import torch

import roundel.torch as hvd
from loops import Distributed, SingleProcess, assert_same_bits, error_of


class Sharded(Distributed):
    def wrap(self, optimizer, model=None):
        names = model.named_parameters() if model else None
        return hvd.ShardedOptimizer(optimizer, names, **self.options)


def check(loop, tolerance=1e-9, **options):
    """`loop(job)` returns a model and its optimizer. Both runs must leave them alike."""
    process_set = options.get("process_set", hvd.global_process_set)
    outcomes = []
    for job in Sharded(options), SingleProcess(process_set.ranks, options):
        torch.manual_seed(0)
        model, optimizer = loop(job)
        state = {
            index: {key: value for key, value in each.items() if value is not None}
            for index, each in optimizer.state_dict()["state"].items()
        }
        outcomes.append((model.state_dict(), state))
    actual, expected = outcomes
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert_same_bits(actual, process_set)


def train(job, model, optimizer, steps=range(3), **options):
    for step in steps:
        optimizer.zero_grad()
        job.backward(error_of(model, step, **options))
        optimizer.step()
    return model, optimizer

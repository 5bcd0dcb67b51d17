"""Compares SyncBatchNorm on the ranks' shares with PyTorch's BatchNorm on the whole batch."""

import copy

import torch
from torch import nn

import roundel.torch as hvd

PLAIN = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


def compare(rows, shape, dtype=torch.float64, device="cpu", tolerance=1e-10, offset=0, **options):
    """Member i gets `rows[i]` rows. The reference runs in float64 on the CPU."""
    process_set = options.pop("process_set", hvd.global_process_set)
    layout = options.pop("memory_format", torch.contiguous_format)
    parameter_dtype = options.pop("parameter_dtype", dtype)
    generator = torch.Generator().manual_seed(0)

    def random(*size, offset=0):
        return (torch.randn(size, generator=generator).double() + offset).to(dtype).double()

    def check(got, expected):
        torch.testing.assert_close(got.double().cpu(), expected, rtol=tolerance, atol=tolerance)

    whole = PLAIN[1 + len(shape)](shape[0], **options).double()
    for parameter in whole.parameters():
        parameter.data = random(shape[0])
    shared = hvd.SyncBatchNorm(shape[0], **options, process_set=process_set)
    shared.to(device, parameter_dtype).load_state_dict(copy.deepcopy(whole.state_dict()))
    start = sum(rows[: process_set.rank()])
    own = slice(start, start + rows[process_set.rank()])

    for is_training in True, True, False:
        batch = random(sum(rows), *shape, offset=offset).requires_grad_()
        upstream = random(sum(rows), *shape)
        share = batch.detach()[own].to(device, dtype, memory_format=layout).requires_grad_()
        expected, output = whole.train(is_training)(batch), shared.train(is_training)(share)
        assert output.dtype == dtype
        assert output.is_contiguous(memory_format=layout)
        check(output, expected[own])
        expected.backward(upstream)
        output.backward(upstream[own].to(device, dtype))
        check(share.grad, batch.grad[own])
        for ours, theirs in zip(shared.parameters(), whole.parameters(), strict=True):
            check(hvd.allreduce(ours.grad, op=hvd.Sum, process_set=process_set), theirs.grad)
            ours.grad = theirs.grad = None
        for ours, theirs in zip(shared.buffers(), whole.buffers(), strict=True):
            check(ours, theirs.double())
            copies = hvd.allgather(ours[None], process_set=process_set)
            assert (copies == ours).all()

"""DistributedOptimizer on GPUs gives the same weights as one process on the combined batch."""

import torch
from on_gpus import on_gpus, own_gpu
from torch import nn

import roundel.torch as hvd


def make_model(seed):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 36, 4)
    return nn.Sequential(*layers).to(own_gpu(), torch.float64, memory_format=torch.channels_last)


def train(model, optimizer, batches):
    scaler = torch.amp.GradScaler()
    for batch in batches:
        optimizer.zero_grad()
        scaler.scale(model(batch).square().mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()


@on_gpus(2, 3)
def test_training_matches_one_process():
    alone, shared = make_model(0), make_model(hvd.rank())
    generator = torch.Generator().manual_seed(1)
    batches = torch.randn(5, 6, 3, 8, 8, generator=generator).to(own_gpu(), torch.float64)
    batches[2, 0] = torch.inf  # All ranks must skip this step.
    train(alone, torch.optim.AdamW(alone.parameters()), batches)

    optimizer = hvd.DistributedOptimizer(
        torch.optim.AdamW(shared.parameters()), shared.named_parameters()
    )
    hvd.broadcast_parameters(shared.state_dict(), root_rank=0)
    train(shared, optimizer, batches[:, hvd.rank() :: hvd.size()])
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    torch.testing.assert_close(shared.state_dict(), alone.state_dict())


@on_gpus(2, 3)
def test_sharded_training_matches_one_process():
    generator = torch.Generator().manual_seed(1)
    batches = torch.randn(5, 6, 3, 8, 8, generator=generator).to(own_gpu(), torch.float64)
    batches[2, 0] = torch.inf
    for fused in False, True:
        alone, shared = make_model(0), make_model(0)
        plain, optimizer = (torch.optim.AdamW(m.parameters(), fused=fused) for m in (alone, shared))
        train(alone, plain, batches)
        train(shared, hvd.ShardedOptimizer(optimizer), batches[:, hvd.rank() :: hvd.size()])
        torch.testing.assert_close(shared.state_dict(), alone.state_dict())
        states = optimizer.state_dict()["state"], plain.state_dict()["state"]
        torch.testing.assert_close(*states, check_device=False)


@on_gpus(2)
def test_gradients_flow_through_collectives():
    own = torch.ones(1 + hvd.rank(), 2, device=own_gpu(), requires_grad=True)
    (hvd.allgather(own).sum() * (1 + hvd.rank())).backward()
    assert (own.grad == 1.5).all()

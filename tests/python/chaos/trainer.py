"""The demo's training, one step at a time: in an elastic worker, and in plain PyTorch."""

import hashlib
import os
import runpy
import socket
import time
from pathlib import Path

import torch

import roundel.torch as hvd
from chaos.diary import Diary, Entry

DEMO = runpy.run_path(str(Path(__file__).resolve().parents[3] / "examples/digits.py"))
BATCH = DEMO["BATCH"]
torch.set_num_threads(1)
(IMAGES, LABELS), TEST = DEMO["load"]("cpu")
STEPS_PER_EPOCH = len(LABELS) // BATCH


def undisturbed_accuracy(steps):
    model, optimizer, scheduler = _build(steps, lambda optimizer, _: optimizer)
    for step in range(steps):
        _take_step(model, optimizer, scheduler, step, 0, 1)
    return _accuracy(model)


def work(folder, steps):
    hvd.init()
    model, optimizer, scheduler = _build(steps, hvd.DistributedOptimizer)
    state = hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, step=0)
    diary = Diary(folder / "diary")

    def note(event, *more):
        who = hvd.elastic.generation(), hvd.rank(), hvd.size(), socket.gethostname(), os.getpid()
        diary.write(Entry(event, *who, state.step, _digest(model, optimizer, scheduler), *more))

    @hvd.elastic.run
    def train(state):
        note("resumed")
        while state.step < steps:
            # The steps are rationed, so that they last for all the faults.
            if state.step < hvd.broadcast_object(int(os.readlink(folder / "ration"))):
                _take_step(model, optimizer, scheduler, state.step, hvd.rank(), hvd.size())
                state.step += 1
                state.commit()
                note("committed")
            else:
                time.sleep(0.1)
                state.check_host_updates()

    train(state)
    note("finished", _accuracy(model))


def _build(steps, distribute):
    torch.manual_seed(0)
    model = DEMO["make_model"]()
    optimizer = distribute(torch.optim.AdamW(model.parameters()), model.named_parameters())
    return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)


def _take_step(model, optimizer, scheduler, step, rank, size):
    """The batch and its mean loss are the same for any number of ranks."""
    epoch, batch = divmod(step, STEPS_PER_EPOCH)
    order = torch.randperm(len(LABELS), generator=torch.Generator().manual_seed(epoch))
    own = order.split(BATCH)[batch][rank::size]
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(IMAGES[own]), LABELS[own], reduction="sum")
    (loss * size / BATCH).backward()
    optimizer.step()
    scheduler.step()


@torch.no_grad()
def _accuracy(model):
    return (model(TEST[0]).argmax(1) == TEST[1]).float().mean().item()


def _digest(model, optimizer, scheduler):
    digest = hashlib.sha1(repr((scheduler.last_epoch, optimizer.param_groups[0]["lr"])).encode())
    for parameter in model.parameters():
        moments = optimizer.state.get(parameter, {})
        for tensor in parameter, *(moments[name] for name in sorted(moments)):
            digest.update(tensor.detach().numpy().tobytes())
    return digest.hexdigest()[:16]

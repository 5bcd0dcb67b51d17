"""A small model's training, one step at a time: in an elastic worker, and in plain PyTorch."""

import hashlib
import itertools
import logging
import logging.handlers
import os
import queue
import socket
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import roundel.torch as hvd
from chaos.event_log import Entry, EventLog

BATCH, SAMPLES = 60, 1009
# It leaves the cores to the workers that are starting.
SECONDS_BETWEEN_STEPS = 0.02

torch.set_num_threads(1)
torch.manual_seed(0)
DATA = TensorDataset(torch.randn(SAMPLES, 8).double(), torch.randn(SAMPLES, 2).double())


def undisturbed(steps):
    """The summary of the weights after each number of steps."""
    model, optimizer, scheduler = _build(lambda optimizer, _: optimizer)
    summaries = [_summary(model)]
    for step in range(steps):
        _take_step(model, optimizer, scheduler, DATA[_rows(step)], 1)
        summaries.append(_summary(model))
    return summaries


def work(folder):
    log = _log_through_a_thread()
    hvd.init()
    model, optimizer, scheduler = _build(hvd.DistributedOptimizer)
    state = hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, step=0)
    events = EventLog(folder / "events")

    def note(event):
        who = hvd.elastic.generation(), hvd.rank(), hvd.size(), socket.gethostname(), os.getpid()
        digest = _digest(model, optimizer, scheduler)
        events.write(Entry(event, *who, state.step, digest, _summary(model)))

    @hvd.elastic.run
    def train(state):
        note("resumed")
        rank, size = hvd.rank(), hvd.size()
        batches = (_rows(step)[rank::size] for step in itertools.count(state.step))
        for batch in DataLoader(DATA, None, sampler=batches, num_workers=1):
            _take_step(model, optimizer, scheduler, batch, size)
            state.step += 1
            state.commit()
            note("committed")
            if state.step % 500 == 0:
                log.info("step %d", state.step)
            if hvd.broadcast_object((folder / "stop").exists()):
                return
            time.sleep(SECONDS_BETWEEN_STEPS)

    train(state)


def _log_through_a_thread():
    records = queue.SimpleQueue()
    logging.handlers.QueueListener(records, logging.StreamHandler(sys.stdout)).start()
    log = logging.getLogger("trainer")
    log.addHandler(logging.handlers.QueueHandler(records))
    log.setLevel(logging.INFO)
    return log


def _build(distribute):
    """The loss is convex, so differences in rounding do not grow."""
    torch.manual_seed(0)
    model = nn.Linear(8, 2).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    optimizer = distribute(optimizer, model.named_parameters())
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)


def _rows(step):
    return [(step * BATCH + offset) % SAMPLES for offset in range(BATCH)]


def _take_step(model, optimizer, scheduler, batch, size):
    """The whole batch and its mean loss are the same for any number of ranks."""
    optimizer.zero_grad()
    ((model(batch[0]) - batch[1]).square().sum() * size / BATCH).backward()
    optimizer.step()
    scheduler.step()


def _summary(model):
    return sum(parameter.sum().item() for parameter in model.parameters())


def _digest(model, optimizer, scheduler):
    digest = hashlib.sha1(repr((scheduler.last_epoch, optimizer.param_groups[0]["lr"])).encode())
    for parameter in model.parameters():
        moments = optimizer.state.get(parameter, {})
        for tensor in parameter, *(moments[name] for name in sorted(moments)):
            digest.update(tensor.detach().numpy().tobytes())
    return digest.hexdigest()[:16]


if __name__ == "__main__":
    work(Path(sys.argv[1]))

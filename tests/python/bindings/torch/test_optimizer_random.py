"""Random training loops give the weights of one process. ROUNDEL_TEST_LOOPS runs more of them."""

import contextlib
import os
import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import roundel.torch as hvd
from loops import SMALL_BUCKETS, assert_same_bits, batch, sgd, shm

LOOPS = int(os.environ.get("ROUNDEL_TEST_LOOPS", "120"))
STEPS, LAYERS = 7, 5


@dataclass
class Pass:
    layers: list
    rows: int
    seed: int
    is_local: bool = False
    fails: bool = False
    overflows: bool = False


class Loop:
    """`steps[i][rank]` lists that rank's passes, or is None once it has joined."""

    def __init__(self, seed, ranks):
        self.random = random.Random(seed)
        choose, chance = self.random.choice, self.chance
        self.is_sharded = chance(0.3)
        self.sync = "backward" if self.is_sharded else choose(["backward", "step"])
        self.is_weighted = chance(0.4)
        self.op = hvd.Average if self.is_weighted else choose([hvd.Average, hvd.Sum])
        self.accumulation = choose([None, "argument", "no_sync", "every pass"])
        self.clip = choose([None, "norm", "norm", "value"])
        self.clips_together = chance(0.5)
        self.has_scaler = chance(0.3) and hasattr(torch.amp, "GradScaler")
        self.is_uneven = chance(0.6)
        self.clears_to_none = chance(0.7)
        self.clears_the_model = chance(0.5)
        # The docs require it, or a rank without gradients would miss a sharded norm's allreduce.
        self.synchronizes = chance(0.15) or (self.is_sharded and self.is_uneven)
        self.joins = not self.is_sharded and chance(0.3)
        ends = [self.random.randint(0, STEPS) if self.joins else STEPS for _ in range(ranks)]
        ends[self.random.randrange(ranks)] = STEPS
        self.steps = [self.draw_step(index, ends) for index in range(STEPS)]

    def chance(self, probability):
        return self.random.random() < probability

    def draw_step(self, index, ends):
        count = 3 if self.accumulation else 1
        if self.accumulation and index > 0 and self.chance(0.3):
            count = self.random.randint(1, 2)  # A ragged end.
        step = []
        for end in ends:
            is_short = self.is_uneven and index > 0 and self.chance(0.25)
            passes = [
                self.draw_pass() for _ in range(self.random.randrange(count) if is_short else count)
            ]
            for each in passes[: 2 if self.accumulation == "no_sync" else 0]:
                each.is_local = True
            step.append(passes if index < end else None)
        drawn = [each for passes in step if passes for each in passes]
        if drawn and self.has_scaler and self.chance(0.2):
            self.random.choice(drawn).overflows = True
        elif drawn and count == 1 and self.is_uneven and self.chance(0.3):
            self.random.choice(drawn).fails = True
        return step

    def draw_pass(self):
        layers = self.random.choices(range(LAYERS - 1), k=self.random.randint(2, 4))
        if self.chance(0.5):
            layers = list(range(LAYERS - 1))
        rows = self.random.randint(0 if self.chance(0.3) else 1, 6) if self.is_weighted else 4
        return Pass(layers, rows, self.random.getrandbits(30))


def make_model():
    """The last layer is never used, and two others share their weight."""
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(4, 4, dtype=torch.float64) for _ in range(LAYERS))
    model[2].weight = model[0].weight
    return model


def run_out_of_memory(_gradient):
    raise MemoryError


def loss_of(model, one):
    values = batch(one.seed, shape=(one.rows, 4))
    for depth, layer in enumerate(one.layers):
        values = model[layer](values).tanh()
        if one.fails and depth == 0:
            values.register_hook(run_out_of_memory)
    # Over no rows this is 0 / 0, as a masked mean is, and so are its gradients.
    loss = ((values - 1).square().sum() + 0 * model[one.layers[-1]].bias.sum()) / one.rows
    return loss * torch.inf if one.overflows and one.rows else loss


def clip(loop, model):
    if loop.clip == "norm":
        clip_grad_norm_(model.parameters(), 0.5, foreach=None if loop.clips_together else False)
    elif loop.clip == "value" and any(p.grad is not None for p in model.parameters()):
        clip_grad_value_(model.parameters(), 0.1, foreach=None if loop.clips_together else False)


def step_distributed(loop, passes, model, optimizer, scaler):
    (model if loop.clears_the_model else optimizer).zero_grad(set_to_none=loop.clears_to_none)
    for one in passes:
        if loop.is_weighted:
            optimizer.set_batch_weight(torch.tensor(one.rows) if one.seed % 2 else one.rows)
        loss = loss_of(model, one)
        context = optimizer.no_sync() if one.is_local else contextlib.nullcontext()
        with context, contextlib.suppress(MemoryError):
            (scaler.scale(loss) if scaler else loss).backward()
    if loop.synchronizes:
        optimizer.synchronize()
    if scaler and loop.clip:
        scaler.unscale_(optimizer)
    clip(loop, model)
    if scaler:
        scaler.step(optimizer)
        scaler.update()
    else:
        optimizer.step()


def step_single_process(loop, step, model, optimizer):
    model.zero_grad(set_to_none=loop.clears_to_none)
    passes = [one for own in step for one in own or () if not one.fails]
    if any(one.overflows and one.rows for one in passes):
        divisor = None
    elif loop.is_weighted:
        divisor = max(1, sum(one.rows for one in passes))
    else:
        divisor = 1 if loop.op == hvd.Sum else len(step)
    for one in passes:
        if one.rows:
            (
                loss_of(model, one) * (one.rows if loop.is_weighted else 1) / (divisor or 1)
            ).backward()
        else:
            (0 * sum(p.sum() for layer in one.layers for p in model[layer].parameters())).backward()
    if divisor is not None:
        clip(loop, model)
        optimizer.step()


def run(loop):
    model = make_model()
    options = {
        "op": loop.op,
        "backward_passes_per_step": 3 if loop.accumulation == "argument" else 1,
    }
    if loop.is_sharded:
        optimizer = hvd.ShardedOptimizer(sgd(model), model.named_parameters(), **options)
    else:
        optimizer = hvd.DistributedOptimizer(
            sgd(model), model.named_parameters(), sync=loop.sync, **options
        )
    scaler = torch.amp.GradScaler("cpu", 256.0, growth_interval=2) if loop.has_scaler else None
    if scaler:
        scaler.scale(torch.ones(()))  # It refuses to step before it has scaled anything.
    history = []
    for step in loop.steps:
        if step[hvd.rank()] is not None:
            step_distributed(loop, step[hvd.rank()], model, optimizer, scaler)
            history.append([p.grad is not None for p in model.parameters()])
    if loop.joins:
        hvd.join()
    assert_same_bits((model.state_dict(), optimizer.state_dict()["state"]))

    alone = make_model()
    plain = sgd(alone)
    for step, has_gradients in zip(
        loop.steps, max(hvd.allgather_object(history), key=len), strict=True
    ):
        has_failure = any(one.fails for own in step for one in own or ())
        if has_failure and not any(has_gradients):
            alone.zero_grad()  # Part of the failed pass was sent, so all ranks drop the step.
        else:
            step_single_process(loop, step, alone, plain)
            if has_failure:  # The failed rank's zeros are dropped with its pass.
                for parameter, is_kept in zip(alone.parameters(), has_gradients, strict=True):
                    assert is_kept or parameter.grad is None or not parameter.grad.any()
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=1e-9, atol=1e-9)


@shm(2, 3, settings=SMALL_BUCKETS | {"ROUNDEL_LOG_LEVEL": "error"}, timeout=LOOPS)
def test_random_loops_equal_one_process():
    for seed in range(LOOPS):
        loop = Loop(seed, hvd.size())
        try:
            run(loop)
        except BaseException as error:
            options = {key: value for key, value in vars(loop).items() if key != "random"}
            raise AssertionError(f"seed {seed}: {options}") from error

"""ShardedOptimizer's state: its size, its formats, and the errors for mistakes."""

import copy
import functools
import io

import pytest
import torch
from torch import nn, optim

import roundel.torch as hvd
from harness import DATA, assert_succeeded, run_script
from loops import SingleProcess, batch, mlp, sgd, shm
from sharding import Sharded, check, train

SAMPLE = DATA / "sharded-version-1/shards.pt"


def start(job, make=optim.AdamW):
    torch.manual_seed(0)
    model = mlp()
    model[0].weight.data = model[0].weight.data.t().contiguous().t()
    return model, job.wrap(make(model.parameters()), model)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def bytes_of(optimizer):
    values = (value for state in optimizer.state.values() for value in state.values())
    return sum(value.untyped_storage().nbytes() for value in values)


@shm(2, 3)
def test_each_rank_holds_its_part_of_the_state():
    for make in optim.AdamW, optim.Adagrad:
        sizes = []
        for job in Sharded({}), SingleProcess([0], {}):
            torch.manual_seed(0)
            model = nn.TransformerEncoderLayer(20, 2, 37).double()
            _, optimizer = train(job, model, job.wrap(make(model.parameters())), [0], shape=(2, 20))
            sizes.append(bytes_of(optimizer))
            optimizer.load_state_dict(optimizer.state_dict())
            assert bytes_of(optimizer) == sizes[-1]
        assert sizes[0] * hvd.size() == pytest.approx(sizes[1], rel=0.05)


@shm(3)
def test_training_continues_from_every_form_of_the_state():
    def own(optimizer):
        return optimizer.shard_state_dict()

    def all_shards(optimizer):
        return hvd.allgather_object(own(optimizer))[::-1]

    def loop(job, save):
        model, optimizer = train(job, *start(job))
        state = through_a_file(save(optimizer) if type(job) is Sharded else optimizer.state_dict())
        optimizer = job.wrap(optim.AdamW(model.parameters(), lr=5))
        optimizer.load_state_dict(state)
        return train(job, model, optimizer)

    for save in own, all_shards, lambda optimizer: optimizer.state_dict():
        check(functools.partial(loop, save=save))


@shm(3)
def test_the_state_moves_between_numbers_of_ranks_and_to_a_plain_optimizer():
    pair, alone = hvd.add_process_set([0, 1]), SingleProcess([0], {})
    _, expected = train(alone, *start(alone), range(4))
    model, _ = start(alone)
    plain = optim.AdamW(model.parameters())
    train(alone, model, plain, [0])
    state = plain.state_dict()
    for step, process_set in (1, hvd.global_process_set), (2, pair):
        job = Sharded({"process_set": process_set})
        job.ranks = [0]
        optimizer = job.wrap(optim.AdamW(model.parameters()))
        optimizer.load_state_dict(state)
        train(job, model, optimizer, [step])
        state = hvd.allgather_object(optimizer.shard_state_dict())[: process_set.size()]
    del optimizer
    model.zero_grad()
    twin = copy.deepcopy(model)
    plain = optim.AdamW(twin.parameters())
    plain.load_state_dict(hvd.merge_optimizer_shards(state))
    train(alone, twin, plain, [3])
    torch.testing.assert_close(plain.state_dict()["state"], expected.state_dict()["state"])


@shm(2)
def test_wrapping_late_and_broadcasting_the_state():
    def loop(job):
        alone = SingleProcess([0], {})
        model, optimizer = train(alone, *start(alone))
        model.zero_grad()
        if type(job) is SingleProcess:
            return train(job, *train(job, model, optimizer))
        optimizer = job.wrap(optimizer if hvd.rank() else optim.AdamW(model.parameters(), lr=5))
        for _ in range(2):  # Once from the root's whole state, and once from all shards.
            hvd.broadcast_optimizer_state(optimizer, root_rank=1)
            train(job, model, optimizer)
        return model, optimizer

    check(loop)


@shm(3)
def test_the_ranks_change():
    alone, pair = SingleProcess([0], {}), hvd.add_process_set([0, 1])
    job = Sharded({"process_set": pair})
    job.ranks = [0]
    model, optimizer = train(job, *start(job))

    def restart(ranks):
        hvd.shutdown()
        hvd.init()
        pair.ranks = ranks
        hvd.add_process_set(pair)
        optimizer.zero_grad()

    restart([0])
    if hvd.rank() < 2:
        with pytest.raises(RuntimeError, match="of 2, but this is now rank 0 of 1; load a state"):
            optimizer.step()
    restart([0, 1])
    optimizer.state_dict()
    restart([1, 2])
    train(job, model, optimizer)
    expected, _ = train(alone, *train(alone, *start(alone)))
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_version_1_still_loads():
    """The sample is from SGD's first step with momentum, so the momentum equals the gradient."""
    shards = torch.load(SAMPLE, weights_only=True)
    parameters = [nn.Parameter(torch.zeros(shape)) for shape in [(2, 3), (1,), ()]]
    optimizer = optim.SGD(parameters, lr=1)
    optimizer.load_state_dict(hvd.merge_optimizer_shards(shards))
    momenta = [optimizer.state[parameter]["momentum_buffer"].tolist() for parameter in parameters]
    assert momenta == [[[0, 1, 2], [3, 4, 5]], [6], 7]
    assert optimizer.param_groups[0]["momentum"] == 0.9


@shm(2)
def test_wrong_state_is_refused():
    job = Sharded({})
    model, optimizer = train(job, *start(job))
    earlier = copy.deepcopy(hvd.allgather_object(optimizer.shard_state_dict()))
    train(job, model, optimizer)
    shards = hvd.allgather_object(optimizer.shard_state_dict())
    other = SingleProcess([0], {})
    wider = nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 4)).double()
    _, of_wider = train(other, wider, optim.AdamW(wider.parameters()))
    for state, complaint in [
        (shards[1 - hvd.rank()], "the shard is for rank . of 2, and this is rank . of 2"),
        (shards[:1], "needed once, but there is rank 0 of 2$"),
        ([], "there is none"),
        ([shards[0], earlier[1]], "not from one step"),
        (shards[hvd.rank()] | {"version": 2}, "has version 2"),
        (["rank-0.pt"], "not this str"),
        (of_wider.state_dict(), r"has the shape \[7, 4\], but its parameter has \[6, 4\]"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            optimizer.load_state_dict(state)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(optimizer)


class Normalized(optim.SGD):
    """Like LARS or LAMB, it has only element-wise state, but uses a whole layer's norm."""

    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"] if group.get("normalizes", True) else ():
                parameter.grad /= parameter.grad.norm()
        super().step()


@shm(1)
def test_what_cannot_be_sharded_is_refused():
    matrix = [nn.Parameter(torch.ones(3, 3))]
    names = "LBFGS", "SparseAdam", "Adafactor", "Muon"
    for make in Normalized, *(getattr(optim, name) for name in names if hasattr(optim, name)):
        with pytest.raises(ValueError, match=f"{make.__name__} cannot be sharded"):
            hvd.ShardedOptimizer(make(matrix, lr=1e-30))
    optimizer = hvd.ShardedOptimizer(Normalized([{"params": matrix, "normalizes": False}], lr=1))
    with pytest.raises(ValueError, match="took other steps"):
        optimizer.add_param_group({"params": torch.ones(2)})
    hvd.ShardedOptimizer(Normalized(matrix, lr=1), check_elementwise=False)
    for plain, options, complaint in [
        (optimizer, {}, "already distributed"),
        (mlp(), {}, "not Sequential"),
        (sgd(mlp()), {"op": hvd.Adasum}, "Average or Sum"),
        (sgd(mlp()), {"compression": "fp16"}, "compression must be"),
        (sgd(mlp()), {"process_set": [0]}, "must be a ProcessSet"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            hvd.ShardedOptimizer(plain, **options)
    for op in hvd.Average, hvd.Adasum:
        with pytest.raises(ValueError, match="is a ShardedOptimizer"):
            hvd.DistributedOptimizer(optimizer, op=op)


@shm(1, 2)
def test_sparse_gradients_are_refused():
    model = nn.Embedding(3, 2, sparse=True)
    optimizer = hvd.ShardedOptimizer(optim.SGD(model.parameters(), 1), model.named_parameters())
    with pytest.raises(ValueError, match="weight' is sparse"):
        model(torch.tensor([1])).sum().backward()
        optimizer.step()


@shm(2)
def test_mismatched_shards_change_no_weights():
    weights = nn.Parameter(batch(0).t().contiguous().t() if hvd.rank() else batch(0))
    optimizer = hvd.ShardedOptimizer(optim.SGD([weights], lr=1), [("weights", weights)])
    weights.sum().backward()
    with pytest.raises(hvd.RoundelInternalError, match=r"'weights'.*\[0, 1\] on rank 0.*\[1, 0\]"):
        optimizer.step()
    assert torch.equal(weights, batch(0))


@shm(2)
def test_a_rank_cannot_join():
    model, optimizer = start(Sharded({}))
    if hvd.rank() == 0:
        with pytest.raises(hvd.RoundelInternalError, match="needs rank 1, which has joined"):
            train(Sharded({}), model, optimizer)
    hvd.join()


@shm(2)
def test_saving_on_only_one_rank_gives_a_clear_error():
    job = Sharded({})
    model, optimizer = train(job, *start(job))
    with pytest.raises(hvd.RoundelInternalError, match="ShardedOptimizer, which every rank must"):
        if hvd.rank() == 0:
            optimizer.state_dict()
        train(job, model, optimizer)


@pytest.mark.slow
def test_elastic_training_from_a_gathered_state():
    source = """
        import os, torch
        import roundel.torch as hvd

        def start():
            model = torch.nn.ParameterList([torch.arange(5.0)])
            return model, torch.optim.AdamW(model.parameters(), lr=0.1)

        def take_step(model, optimizer, step):
            optimizer.zero_grad()
            (model[0] - step).square().sum().backward()
            optimizer.step()

        hvd.init()
        model, optimizer = start()
        optimizer = hvd.ShardedOptimizer(optimizer)

        @hvd.elastic.run
        def train(state):
            optimizer.load_state_dict(state.gathered)
            while state.step < 6:
                if state.step == 3 and hvd.rank() == 1:
                    os.kill(os.getpid(), 9)
                take_step(model, optimizer, state.step)
                state.step += 1
                if state.step % 2 == 0:
                    state.gathered = optimizer.state_dict()
                    state.commit()

        train(hvd.elastic.TorchState(model, gathered=optimizer.state_dict(), step=0))
        alone, plain = start()
        for step in range(6):
            take_step(alone, plain, step)
        torch.testing.assert_close(model[0], alone[0])
        print("finished on", hvd.size())
    """
    done = run_script(2, source, "--min-np", 1)
    assert_succeeded(done)
    assert "finished on 1" in done.stdout


@shm(2)
def test_shards_from_different_steps_are_refused_however_they_are_loaded():
    # SGD's state has no step count. Without the key "step", only Adam's own count is left.
    for make, has_key in (
        (functools.partial(optim.SGD, lr=0.1, momentum=0.9), True),
        (optim.Adam, False),
    ):
        torch.manual_seed(0)
        job, model = Sharded({}), mlp()
        optimizer = job.wrap(make(model.parameters()))
        saved = []
        for step in range(2):
            train(job, model, optimizer, [step])
            saved.append(copy.deepcopy(optimizer.shard_state_dict()))
            if not has_key:
                del saved[-1]["step"]
        mixed = hvd.allgather_object(saved[hvd.rank()])
        for load in optimizer.load_state_dict, hvd.merge_optimizer_shards:
            with pytest.raises(ValueError, match="not from one step"):
                load(mixed)
        optimizer.load_state_dict(mixed[hvd.rank()])
        with pytest.raises(ValueError, match="rank 0's is from step 1, but rank 1's from step 2"):
            optimizer.state_dict()
        with pytest.raises(hvd.RoundelInternalError, match="step 1 on rank 0, but from step 2"):
            train(job, model, optimizer)
        optimizer.load_state_dict(saved[0])
        train(job, model, optimizer)

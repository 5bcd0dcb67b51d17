"""States whose structure changes between commits, compared with one process without failures."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import roundel.torch as hvd
from elastic_scripts import run_elastic
from harness import assert_succeeded, on_ranks
from roundel.elastic._serialize import try_dumps


def make_state():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[1:].parameters(), 0.1)
    return hvd.elastic.TorchState(model, optimizer, extra=None, step=0)


def add_group(state, module):
    state.optimizer.add_param_group({"params": list(module.parameters()), "lr": 0.02})


def unfreeze(state):
    add_group(state, state.model[0].requires_grad_(True))


def append_layers(state):
    shared = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    state.model.extend([shared, nn.LeakyReLU(0.3), shared])
    add_group(state, shared)


def replace_head(state):
    state.model[2] = nn.Linear(4, 5)
    add_group(state, state.model[2])


def replace_head_with_same_shape(state):
    state.model[2] = nn.Linear(4, 3)
    add_group(state, state.model[2])


def remove_layer(state):
    state.model[1] = nn.Identity()


def widen_in_place(state):
    for parameter in state.model[2].parameters():
        parameter.data, parameter.grad = torch.cat([parameter.data] * 2), None
        del state.optimizer.state[parameter]
    state.model[2].out_features = 6


def prune_weights(state):
    prune.l1_unstructured(state.model[2], "weight", 0.5)


def normalize_weights(state):
    parametrizations.spectral_norm(state.model[2], n_power_iterations=1)


def add_attributes(state):
    state.best = {"loss": torch.ones(2)}
    state.extra = copy.deepcopy(state.model)
    state.schedule = torch.optim.lr_scheduler.ExponentialLR(state.optimizer, 0.5)


def replace_model_and_optimizer(state):
    state.model = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
    state.optimizer = torch.optim.SGD(state.model.parameters(), 0.1, momentum=0.9)


def take_steps(state, count=2):
    for _ in range(count):
        state.optimizer.zero_grad()
        state.model(torch.arange(12.0).view(4, 3).sin()).square().mean().backward()
        state.optimizer.step()
        if hasattr(state, "schedule"):
            state.schedule.step()
        state.step += 1


def assert_train_alike(state, expected):
    for one in state, expected:
        take_steps(one)
    assert repr(state.model) == repr(expected.model)
    torch.testing.assert_close(state.model.state_dict(), expected.model.state_dict())
    facts = [
        {
            "names": sorted(name for name in vars(one) if not name.startswith("_")),
            "values": (one.step, type(one.extra), repr(getattr(one, "best", None))),
            "groups": one.optimizer.state_dict()["param_groups"],
            "trainable": [each.requires_grad for each in one.model.parameters()],
        }
        for one in (state, expected)
    ]
    assert facts[0] == facts[1]


@pytest.mark.parametrize(
    "change",
    [
        *(unfreeze, append_layers, replace_head, replace_head_with_same_shape, remove_layer),
        *(widen_in_place, prune_weights, normalize_weights, add_attributes),
        replace_model_and_optimizer,
    ],
)
@on_ranks(2, transports=["shm"])
def test_a_change_is_undone_by_a_restore_and_reaches_others_with_a_commit(change):
    def reference(is_changed):
        take_steps(plain := make_state())
        if is_changed:
            change(plain)
            take_steps(plain)
        return plain

    @hvd.elastic.run
    def undo(state):
        take_steps(state)
        state.commit()
        model, parameters = state.model, list(state.model.parameters())
        change(state)
        take_steps(state)
        state.restore()
        assert state.model is model
        assert list(map(id, model.parameters())) == list(map(id, parameters))

    undo(state := make_state())
    assert_train_alike(state, reference(False))

    @hvd.elastic.run
    def synchronize(state):
        if hvd.rank() == 0:
            take_steps(state)
            change(state)
            take_steps(state)
        state.sync()

    synchronize(state := make_state())
    stored = try_dumps(state._export(), {})
    assert_train_alike(state, reference(True))
    (resumed := make_state())._import(pickle.loads(stored))
    assert_train_alike(resumed, reference(True))


@on_ranks(2, transports=["shm"])
def test_attributes_of_one_worker_stay_out_of_the_state():
    state = hvd.elastic.ObjectState(step=0)
    state.own, state.epoch = hvd.rank(), 5

    @hvd.elastic.run
    def train(state):
        state.loader = loader = torch.utils.data.DataLoader(range(3))
        state.epoch += 1
        state.restore()
        assert state.epoch == 5
        state.commit()
        state.sync()
        assert (state.own, state.loader) == (hvd.rank(), loader)

    train(state)


def test_lost_ranks_around_a_change_of_structure_and_a_new_worker():
    source = """
        import torch
        from torch import nn
        import roundel.torch as hvd

        torch.set_default_dtype(torch.float64)

        def build():
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
            model[0].requires_grad_(False)
            return model, torch.optim.Adam(model[2].parameters(), lr=0.02)

        def take_step(model, optimizer, step, rows):
            torch.manual_seed(step)
            if step == 3:
                optimizer.add_param_group({"params": model[0].requires_grad_(True).parameters()})
            if step == 5:
                model.append(nn.Linear(2, 2))
                optimizer.add_param_group({"params": model[3].parameters()})
            x = torch.randn(6, 4)[rows]
            optimizer.zero_grad()
            (model(x) - x[:, :2]).square().mean().backward()
            nn.utils.clip_grad_norm_(optimizer.param_groups[-1]["params"], 0.1)
            optimizer.step()

        model, optimizer = build()
        hvd.init()
        hvd.DistributedOptimizer(optimizer, model.named_parameters())

        @hvd.elastic.run
        def train(state):
            while state.step < 10:
                if state.step in (2, 8):
                    wait_for_size(state, 3)
                take_step(model, optimizer, state.step, slice(hvd.rank(), None, hvd.size()))
                die_if(0, state.step == 3)  # The commit is from before the first change.
                die_if(1, state.step == 6)
                state.step += 1
                if state.step % 2 == 0:
                    state.commit()

        train(hvd.elastic.TorchState(model, optimizer, step=0))
        alone, plain = build()
        for step in range(10):
            take_step(alone, plain, step, slice(None))
        torch.testing.assert_close(model.state_dict(), alone.state_dict())
        emit(done=True)
    """
    result, records = run_elastic(3, source, timeout=280)
    assert_succeeded(result)
    assert "Traceback" not in result.stderr
    assert "going back" not in result.stderr
    assert {record["worker"] for record in records} == {2, 3, 4}

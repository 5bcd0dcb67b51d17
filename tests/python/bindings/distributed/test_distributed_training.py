"""Models that train through torch.distributed must end with the weights that Gloo gives."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from backends import (
    GLOO_ON_LOOPBACK,
    assert_trains_as_on_gloo,
    default_group,
    needs_torch,
    shared_folder,
)
from harness import on_ranks


def with_gloo(ranks):
    return on_ranks(ranks, transports=("shm",), settings=GLOO_ON_LOOPBACK)


class Classifier(nn.Module):
    def __init__(self, is_sparse=False):
        super().__init__()
        self.embedding = nn.EmbeddingBag(20, 16, sparse=is_sparse)
        self.norm = nn.BatchNorm1d(16)
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))

    def forward(self, words):
        return self.layers(self.norm(self.embedding(words)))


def take_steps(model, optimizer, steps=4):
    for _ in range(steps):
        words = torch.randint(20, (8, 3))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(words), words[:, 0] % 16).backward()
        optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


@pytest.mark.parametrize(
    "variant", ["buckets", "views", "unused", "static", "sparse", "fp16", "uneven"]
)
@with_gloo(2)
def test_ddp(variant):
    def train():
        model = Classifier(is_sparse=variant == "sparse")
        if variant == "unused":
            model.spare = nn.Linear(2, 2)
        replica = DistributedDataParallel(
            model,
            bucket_cap_mb=0.001,
            gradient_as_bucket_view=variant == "views",
            find_unused_parameters=variant == "unused",
            static_graph=variant == "static",
        )
        if variant == "fp16":
            from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

            replica.register_comm_hook(None, default_hooks.fp16_compress_hook)
        with replica.join(enable=variant == "uneven"):
            take_steps(replica, sgd(model), 4 + (variant == "uneven") * dist.get_rank())
        return model.state_dict()

    # Two addends give the same bits in either order.
    assert_trains_as_on_gloo(train, rtol=0, atol=0)


@with_gloo(2)
def test_ddp_join_divides_by_the_ranks_that_still_work():
    with default_group():
        replica = DistributedDataParallel(nn.Linear(2, 1))
        with replica.join(divide_by_initial_world_size=False):
            for _ in range(2 + dist.get_rank()):
                replica.zero_grad()
                replica(torch.ones(1, 2)).sum().backward()
                assert replica.module.bias.grad == 1


@pytest.mark.parametrize("hook", ["ALLREDUCE", "FP16_COMPRESS"])
@with_gloo(2)
def test_ddps_built_in_comm_hooks(hook):
    def train():
        replica = DistributedDataParallel(model := Classifier(), bucket_cap_mb=0.001)
        replica._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
        take_steps(replica, sgd(model))
        return model.state_dict()

    assert_trains_as_on_gloo(train, rtol=0, atol=0)


def mean_in_two_collectives(_state, bucket):
    """The second has the size of the first, so a wrong order would give a wrong sum."""

    def again(future):
        return dist.all_reduce(future.value()[0] / 4, async_op=True).get_future().wait()[0]

    # One rank's futures complete before its callbacks are attached, and the other's after.
    future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    time.sleep(0.01 * dist.get_rank())
    return future.then(again)


def mean_with_a_wait(_state, bucket):
    future = dist.all_reduce(bucket.buffer().div_(2), async_op=True).get_future()
    future.wait()
    return future.then(lambda done: done.value()[0])


@pytest.mark.parametrize("hook", [mean_in_two_collectives, mean_with_a_wait])
@pytest.mark.parametrize("is_static", [False, True])
@with_gloo(2)
def test_comm_hooks_that_chain_or_wait(hook, is_static):
    def train():
        model = Classifier()
        replica = DistributedDataParallel(model, bucket_cap_mb=0.001, static_graph=is_static)
        if dist.get_backend() == "roundel":
            replica.register_comm_hook(None, hook)
        take_steps(replica, sgd(model))
        return model.state_dict()

    assert_trains_as_on_gloo(train)


@with_gloo(2)
def test_powersgd_with_several_buckets_is_exact_for_gradients_of_low_rank():
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    def train(rows, wrap):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4))).double()
        inputs, runner, optimizer = torch.randn(5, 2, 32).double(), wrap(model), sgd(model)
        for batch in inputs:
            optimizer.zero_grad()
            runner(batch[rows]).tanh().mean().backward()
            optimizer.step()
        return model.state_dict()

    def compressed(model):
        replica = DistributedDataParallel(model, bucket_cap_mb=0.005)
        state = power.PowerSGDState(None, 2, 2, use_error_feedback=False, warm_start=False)
        replica.register_comm_hook(state, power.powerSGD_hook)
        return replica

    with default_group():
        distributed = train(slice(dist.get_rank(), None, 2), compressed)
    torch.testing.assert_close(distributed, train(slice(None), lambda model: model))


@pytest.mark.parametrize("is_fp16", [False, True])
@with_gloo(2)
def test_backward_goes_on_while_a_default_hooks_bucket_is_in_flight(is_fp16):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    with default_group():
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
        replica = DistributedDataParallel(model, bucket_cap_mb=0.001)
        if is_fp16:
            replica.register_comm_hook(None, fp16_compress_hook)
        for _ in range(2):
            replica(torch.ones(64)).sum().backward()
        loss = replica(torch.ones(64)).sum()
        # Rank 1 starts its pass only when rank 0 has got beyond its first bucket.
        if dist.get_rank() == 0:
            model[0].weight.register_hook(lambda _: dist.send(torch.ones(1), 1))
        else:
            dist.recv(torch.ones(1), 0)
        loss.backward()


@pytest.mark.slow
@with_gloo(2)
def test_compiled_ddp():
    def train():
        model = Classifier()
        take_steps(torch.compile(DistributedDataParallel(model), backend="eager"), sgd(model))
        return model.state_dict()

    assert_trains_as_on_gloo(train, rtol=0, atol=0)


def whole_weights(model):
    return {name: weight.full_tensor() for name, weight in model.named_parameters()}


@needs_torch("2.6", "FSDP2")
@with_gloo(4)
def test_fsdp2_on_a_mesh_resumes_from_a_checkpoint_with_tensor_parallelism():
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def train():
        torch.manual_seed(0)
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
        first = Classifier()
        fully_shard(first.layers[0], mesh=mesh)
        fully_shard(first, mesh=mesh)
        torch.manual_seed(dist.get_rank())
        take_steps(first, optimizer := sgd(first))

        second = Classifier()
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(second.layers, mesh["inner"], plan)
        fully_shard(second, mesh=mesh["outer"])
        with shared_folder() as folder:
            checkpoint.async_save(state_of(first, optimizer), checkpoint_id=folder).result()
            loaded = state_of(second, optimizer := sgd(second))
            checkpoint.load(loaded, checkpoint_id=folder)
        set_state_dict(
            second,
            optimizer,
            model_state_dict=loaded["model"],
            optim_state_dict=loaded["optimizer"],
        )
        torch.testing.assert_close(whole_weights(second), whole_weights(first), rtol=0, atol=0)
        torch.manual_seed(mesh["outer"].get_local_rank())
        take_steps(second, optimizer)
        return whole_weights(first), whole_weights(second)

    assert_trains_as_on_gloo(train)

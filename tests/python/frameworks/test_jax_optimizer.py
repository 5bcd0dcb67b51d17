"""`DistributedOptimizer` for optax, against one process on the whole batch."""

import dataclasses
import re
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import roundel.jax as hvd
from compressed import SEPARATE_HOSTS, Int8, cast_sum, to_bf16
from harness import ROOT, on_ranks
from live_jobs import own_counter

on_two = on_ranks(2, transports=("shm",))
ROWS = 12


def make_params():
    random = np.random.default_rng(0)
    return {"fc": {"w": random.standard_normal((4, 3), np.float32), "b": np.zeros(3, np.float32)}}


def batch_of(step):
    return np.random.default_rng(step).standard_normal((ROWS, 4), np.float32)


def clipped_adam():
    return optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.05))


def make_step(optimizer, is_weighted=False):
    def loss(params, x):
        return jnp.square(jnp.tanh(x @ params["fc"]["w"] + params["fc"]["b"]) - 0.5).mean()

    def step(params, state, x):
        extra = {"batch_weight": len(x)} if is_weighted else {}
        updates, state = optimizer.update(jax.grad(loss)(params, x), state, params, **extra)
        return optax.apply_updates(params, updates), state

    return step


def train(optimizer, batches, is_weighted=False, wrap=jax.jit):
    params, step = make_params(), wrap(make_step(optimizer, is_weighted))
    state = optimizer.init(params)
    for batch in batches:
        params, state = step(params, state, batch)
    return params


def assert_like_one_process(params, optimizer, steps=4):
    expected = train(optimizer, map(batch_of, range(steps)))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), params, expected)


def own_batches(steps=4):
    return [batch_of(step)[hvd.rank() :: hvd.size()] for step in range(steps)]


@on_ranks(2, 4, transports=("shm",))
def test_training_matches_one_process():
    optimizer = hvd.DistributedOptimizer(clipped_adam(), gradient_predivide_factor=2)
    assert_like_one_process(train(optimizer, own_batches()), clipped_adam())


@on_two
def test_steps_are_counted_for_monitoring():
    jax.block_until_ready(train(hvd.DistributedOptimizer(optax.sgd(0.1)), own_batches(3)))
    assert own_counter("steps") == 3
    hvd.barrier()


@on_two
def test_a_compiled_step_calls_no_python():
    optimizer = hvd.DistributedOptimizer(optax.sgd(0.1), skip_nonfinite=2)
    step, params = jax.jit(make_step(optimizer, is_weighted=True)), make_params()
    program = step.lower(params, optimizer.init(params), batch_of(0)).as_text()
    assert re.findall(r"custom_call @(\w+)", program) == ["roundel", "roundel"]


@pytest.mark.slow
@on_two
def test_training_eagerly_and_in_a_scan():
    optimizer, params = hvd.DistributedOptimizer(optax.sgd(0.5)), make_params()
    assert_like_one_process(train(optimizer, own_batches(), wrap=lambda f: f), optax.sgd(0.5))

    step, start = make_step(optimizer), (params, optax.sgd(0.5).init(params))
    (params, _), _ = jax.lax.scan(lambda c, x: (step(*c, x), None), start, np.stack(own_batches()))
    assert_like_one_process(params, optax.sgd(0.5))


@on_two
def test_batch_weights_with_uneven_and_empty_batches():
    """Each rank traces at other steps, and the optimizer is even made while it does."""
    cuts = [3, 3, 0, 7]
    batches = [np.split(batch_of(step), [cut])[hvd.rank()] for step, cut in enumerate(cuts)]

    @jax.jit
    def step(*arguments):
        return make_step(hvd.DistributedOptimizer(optax.sgd(0.5)), True)(*arguments)

    params = make_params()
    state = optax.sgd(0.5).init(params)
    for index, batch in enumerate(batches):
        if (index, hvd.rank()) == (1, 1):
            step.clear_cache()
        params, state = step(params, state, batch)
    assert_like_one_process(params, optax.sgd(0.5))


@on_two
@pytest.mark.parametrize("is_weighted", [False, True])
def test_several_passes_per_step(is_weighted):
    cuts = [1, 5, 10] if is_weighted else [3, 6, 9]
    parts = [np.split(batch_of(step), cuts)[hvd.rank() :: 2] for step in range(4)]
    # Without batch weights, the two passes add up.
    plain = optax.sgd(0.5 if is_weighted else 0.25, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(plain, backward_passes_per_step=2)
    params = train(optimizer, [part for step in parts for part in step], is_weighted)
    assert_like_one_process(params, optax.sgd(0.5, momentum=0.9))


@on_two
def test_weights_that_differ_are_an_error_that_names_the_path():
    optimizer, params = hvd.DistributedOptimizer(optax.sgd(0.1)), make_params()
    step, state, (batch,) = jax.jit(make_step(optimizer)), optimizer.init(params), own_batches(1)
    params["fc"]["b"] += hvd.rank()
    for _ in range(2):
        message = r"'optimizer.fc/b' differ .* broadcast them first.*test_jax_optimizer.py:\d+"
        with pytest.raises(hvd.RoundelInternalError, match=message), hvd.unwrap_errors():
            hvd.synchronize(step(params, state, batch))

    params = hvd.broadcast_parameters(params)
    for _ in range(3):
        params, state = step(params, state, batch)
    params["fc"]["w"] += hvd.rank()
    message = "'optimizer.fc/w' differ between ranks 0 and 1 after step 3"
    with pytest.raises(hvd.RoundelInternalError, match=message), hvd.unwrap_errors():
        for _ in range(2):
            params, state = hvd.synchronize(step(params, state, batch))


@on_two
def test_ranks_with_other_trees_get_an_error():
    tree = {"ab"[hvd.rank()]: jnp.ones(2)}
    with pytest.raises(hvd.RoundelInternalError, match=r"rank 0 has 'optimizer.a'.*'optimizer.b'"):
        hvd.DistributedOptimizer(optax.identity()).update(tree, (), tree)


def nan_on_rank_one():
    return {"good": jnp.ones(2), "bad": jnp.full(2, np.nan if hvd.rank() else 1.0, jnp.float32)}


@on_two
def test_a_nan_is_traced_once_to_its_rank_and_path():
    update = jax.jit(hvd.DistributedOptimizer(optax.identity(), compare_weights=False).update)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(3):
            hvd.synchronize(update(nan_on_rank_one(), ()))
        hvd.barrier()
    (message,) = [str(each.message) for each in seen]
    assert message.startswith("step 1 used gradients that are not finite")
    assert "'optimizer.bad' is not finite: the input of rank 1" in message


@on_two
def test_the_scans_for_a_gpu_trace_a_nan_too():
    update = jax.jit(hvd.DistributedOptimizer(optax.identity(), compare_weights=False).update)
    with (
        mock.patch("roundel.jax._gradients._is_checked_by_runtime", lambda: False),
        warnings.catch_warnings(record=True) as seen,
    ):
        warnings.simplefilter("always")
        for _ in range(3):
            updates, _ = hvd.synchronize(update(nan_on_rank_one(), ()))
        hvd.barrier()
    assert updates["good"].tolist() == [1, 1]
    _from_runtime, from_scans = [str(each.message) for each in seen]
    cause = ["'optimizer.bad' is not finite, but this rank's", "'optimizer.bad' of rank 1 holds"]
    assert from_scans.startswith("step 1 used") and cause[hvd.rank()] in from_scans


@on_two
def test_all_ranks_skip_non_finite_steps_up_to_a_limit():
    optimizer = hvd.DistributedOptimizer(optax.adam(0.1), skip_nonfinite=2)
    params = {"good": jnp.ones(2), "bad": jnp.ones(2)}
    update, state = jax.jit(optimizer.update), optimizer.init(params)
    for steps in 0, 1:
        with pytest.warns(RuntimeWarning, match="is skipped.*'optimizer.bad'.*rank 1"):
            updates, state = hvd.synchronize(update(nan_on_rank_one(), state, params))
            hvd.barrier()
        assert (updates["good"].tolist(), updates["bad"].tolist()) == ([0, 0], [0, 0])
        assert state[0].count == steps
        if not steps:
            updates, state = update(params, state, params)
            assert_allclose(updates["bad"], -0.1, rtol=1e-4)
    with pytest.raises(hvd.NonFiniteError, match="2 steps in a row"), hvd.unwrap_errors():
        hvd.synchronize(update(nan_on_rank_one(), state, params))


@on_two
def test_an_optimizer_that_is_made_for_each_update_counts_its_skipped_steps():
    optimizer = optax.inject_hyperparams(
        lambda rate: hvd.DistributedOptimizer(optax.sgd(rate), skip_nonfinite=2)
    )(rate=0.1)
    params = {"good": jnp.ones(2), "bad": jnp.ones(2)}
    state = optimizer.init(params)
    with warnings.catch_warnings(), pytest.raises(hvd.NonFiniteError, match="2 steps in a row"):
        warnings.simplefilter("ignore")
        for _ in range(2):
            optimizer.update(nan_on_rank_one(), state, params)


@on_two
def test_a_commit_keeps_custom_nodes_and_refuses_a_nan_in_them():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(slots=True)
    class Variable:
        """Like Flax's, it has no `__dict__`, and forwards attributes to its array."""

        value: jax.Array

        def __getattr__(self, name):
            return getattr(object.__getattribute__(self, "value"), name)

    state = hvd.elastic.JaxState(params={"w": Variable(jnp.ones(2))}, other={1: 1, "a": 2})
    state.commit()
    state.params = {"w": Variable(nan_on_rank_one()["bad"])}
    with pytest.raises(hvd.NonFiniteError, match=r"params\['w/value'\] .* on rank 1"):
        state.commit()
    state.restore()
    assert state.params["w"].value.tolist() == [1, 1]


@on_ranks(2, transports=("shm",), settings=SEPARATE_HOSTS)
def test_compression_matches_its_specification():
    gradients = np.random.default_rng(0).standard_normal((3, 2, 20_000), np.float32)
    model = Int8("ab", 20_000)
    for compression, answer in [
        (hvd.Compression.bf16, lambda both: cast_sum("ab", both, to_bf16)),
        (hvd.Compression.int8, model.reduce),
    ]:
        options = {"compression": compression, "op": hvd.Sum, "compare_weights": False}
        update = jax.jit(hvd.DistributedOptimizer(optax.identity(), **options).update)
        for both in gradients:
            assert_allclose(update(both[hvd.rank()], ())[0], answer(both), atol=1e-6)


@on_two
def test_a_rank_outside_the_set_keeps_its_gradients():
    only_one = hvd.add_process_set([1])
    optimizer = hvd.DistributedOptimizer(optax.identity(), process_set=only_one)
    own = jnp.full(2, hvd.rank() + 1.0)
    assert optimizer.update(own, (), own, batch_weight=3)[0].tolist() == own.tolist()


@on_two
def test_a_rank_that_has_joined_contributes_nothing():
    update = jax.jit(hvd.DistributedOptimizer(optax.identity(), op=hvd.Sum).update)
    ones = jnp.ones(3)
    for _ in range(2):
        sums = [update(ones, (), ones)[0] for _ in range(2 + 3 * hvd.rank())]
        assert hvd.join() == 1
        assert [float(total[0]) for total in sums] == [2, 2, 1, 1, 1][: len(sums)]


@on_two
def test_bad_arguments():
    ones, plain = jnp.ones(2), optax.identity()
    update = hvd.DistributedOptimizer(plain).update
    for call, message in [
        (lambda: hvd.DistributedOptimizer(optax.adam), "expected an optax transformation"),
        (lambda: hvd.DistributedOptimizer(plain, op=hvd.Adasum), "Adasum"),
        (lambda: hvd.DistributedOptimizer(plain, backward_passes_per_step=0), "positive integer"),
        (lambda: update(ones, ()), "pass params"),
        (lambda: update({"a": ones}, (), {"b": ones}), "'a', which params lacks"),
        (lambda: update(ones, (), ones, batch_weight=-1), "not negative"),
        (lambda: update(ones, (), ones, batch_weight=ones), "one real number"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(hvd.NonFiniteError, match=r"batch_weight.*the input of rank 1"):
        update(ones, (), ones, batch_weight=jnp.array(1 - 2 * hvd.rank()))


@on_two
def test_the_guides_code():
    page, names = (ROOT / "docs/guides/jax.md").read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
    assert_allclose(names["params"]["w"], np.arange(4), atol=1e-3)

"""`model.fit` on two ranks gives the weights that plain Keras gets on the joined batches."""

import functools
from unittest import mock

import numpy as np
import pytest

from keras_jobs import (
    BATCH,
    KERAS_3,
    ON_TENSORFLOW,
    assert_weights,
    fit_joined,
    fit_own,
    is_keras_3,
    make_data,
    make_model,
    on_keras,
    ops_of,
    rows,
    seeded,
)
from live_jobs import own_counter


def compare(keras, hvd, make_optimizer, wrap=None, data=None, build=make_model, **how):
    """Each rank starts from weights of its own, as in a Horovod program."""
    wrap, data = wrap or {}, data or make_data(4)
    model, alone = build(keras, hvd.rank()), build(keras, 0)
    model.compile(hvd.DistributedOptimizer(make_optimizer(), **wrap), "mse", **how)
    alone.compile(make_optimizer(), "mse")
    fit_own(model, data, hvd.rank(), callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    fit_joined(alone, data, wrap.get("backward_passes_per_step", 1))
    assert_weights(hvd, model, alone)
    return model, alone


@on_keras()
def test_clipping_weight_decay_and_ema(keras, hvd):
    options = {"global_clipnorm": 0.5, "weight_decay": 0.1, "use_ema": True, "ema_momentum": 0.5}
    compare(keras, hvd, lambda: keras.optimizers.SGD(0.1, momentum=0.9, **options))
    assert own_counter("steps") == 4
    hvd.barrier()


@on_keras("tf_keras")
def test_legacy_optimizer(keras, hvd):
    compare(keras, hvd, lambda: keras.optimizers.legacy.Adam(0.05, clipvalue=0.1))


@on_keras(*KERAS_3, quick=["torch"])
def test_keras_accumulates(keras, hvd):
    compare(
        keras, hvd, lambda: keras.optimizers.SGD(0.1, clipnorm=0.3, gradient_accumulation_steps=2)
    )


@on_keras(quick=["torch", "jax", "tf_keras"])
def test_backward_passes_per_step(keras, hvd):
    wrap = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    model, _ = compare(keras, hvd, lambda: keras.optimizers.Adam(0.05, clipvalue=0.2), wrap)
    assert int(model.optimizer.iterations.numpy()) == 2


@on_keras("tf_keras", quick=[])
def test_backward_passes_of_a_legacy_optimizer(keras, hvd):
    wrap = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    compare(keras, hvd, lambda: keras.optimizers.legacy.Adam(0.05), wrap)


@on_keras(quick=["torch"])
def test_sums_over_ranks_and_passes(keras, hvd):
    model, alone, data = make_model(keras), make_model(keras), make_data(4)
    optimizer = keras.optimizers.SGD(0.01)
    model.compile(
        hvd.DistributedOptimizer(optimizer, op=hvd.Sum, backward_passes_per_step=2), "mse"
    )
    alone.compile(keras.optimizers.SGD(0.04), "mse")
    fit_own(model, data, hvd.rank())
    fit_joined(alone, data, 2)
    assert_weights(hvd, model, alone)


@on_keras("jax", *ON_TENSORFLOW, quick=["tensorflow"])
def test_jit_compile_with_steps_per_execution(keras, hvd):
    compare(keras, hvd, lambda: keras.optimizers.SGD(0.1), jit_compile=True, steps_per_execution=2)


@on_keras("jax", *ON_TENSORFLOW, quick=[])
def test_jit_compile_with_backward_passes(keras, hvd):
    wrap = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    how = {"jit_compile": True, "steps_per_execution": 4}
    compare(keras, hvd, lambda: keras.optimizers.Adam(0.05), wrap, **how)


@on_keras("torch", quick=[])
def test_torch_compile(keras, hvd):
    import torch

    with mock.patch("torch.compile", functools.partial(torch.compile, backend="aot_eager")):
        compare(keras, hvd, lambda: keras.optimizers.SGD(0.1), jit_compile=True)


@on_keras("jax", *ON_TENSORFLOW, quick=[])
def test_run_eagerly(keras, hvd):
    wrap = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    compare(keras, hvd, lambda: keras.optimizers.SGD(0.1), wrap, run_eagerly=True)


@pytest.mark.parametrize("passes", [1, pytest.param(2, marks=pytest.mark.slow)])
@on_keras()
def test_overflow_on_one_rank(keras, hvd, passes):
    """All ranks skip that step and halve the scale, as the one process does."""
    keras.mixed_precision.set_global_policy("mixed_float16")
    x, y = make_data(8 * passes)
    y[6 * passes, 1, 0] = 6e4
    wrap = {"backward_passes_per_step": passes, "average_aggregated_gradients": True}
    model, alone = make_model(keras), make_model(keras)

    def scaled(optimizer):
        return keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=64)

    model.compile(scaled(hvd.DistributedOptimizer(keras.optimizers.SGD(0.05), **wrap)), "mse")
    alone.compile(scaled(keras.optimizers.SGD(0.05)), "mse")
    fit_own(model, (x, y), hvd.rank())
    fit_joined(alone, (x, y), passes)
    assert_weights(hvd, model, alone, 3e-3)
    scale = model.optimizer.dynamic_scale if is_keras_3(keras) else model.optimizer.loss_scale
    assert float(scale.numpy()) == 32


@pytest.mark.parametrize("is_outermost", [False, True])
@on_keras(quick=["torch"])
def test_compile_adds_the_loss_scale(keras, hvd, is_outermost):
    keras.mixed_precision.set_global_policy("mixed_float16")
    x, y = make_data(1)
    y[0, 1, 0] = 6e4
    model, optimizer = make_model(keras), keras.optimizers.SGD(0.05)
    if is_outermost:
        optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
    model.compile(hvd.DistributedOptimizer(optimizer), "mse")
    y[0, 0] = model.predict_on_batch(x[0, 0])  # Rank 0's own gradients are finite.
    fit_own(model, (x, y), hvd.rank())
    assert_weights(hvd, model, make_model(keras), 0)
    scale = model.optimizer.dynamic_scale if is_keras_3(keras) else model.optimizer.loss_scale
    assert float(scale.numpy()) == 2**14


def make_embedding(keras, seed):
    inputs = keras.Input((3,), dtype="int32")
    rows = keras.layers.Flatten()(keras.layers.Embedding(9, 2, name="table")(inputs))
    return seeded(keras.Model(inputs, keras.layers.Dense(1, name="out")(rows), name="net"), seed)


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param({}, id="sparse"),
        pytest.param({"sparse_as_dense": True}, id="dense", marks=pytest.mark.slow),
        pytest.param(
            {"backward_passes_per_step": 2, "average_aggregated_gradients": True},
            id="accumulated",
            marks=pytest.mark.slow,
        ),
    ],
)
@on_keras(quick=["tensorflow"])
def test_embedding(keras, hvd, wrap):
    x, y = make_data(4)
    data = (np.abs(x * 10).astype("int32") % 9, y)
    compare(keras, hvd, lambda: keras.optimizers.SGD(0.1), wrap, data, make_embedding)


@on_keras(quick=["tensorflow"])
def test_model_that_fit_builds(keras, hvd):
    """Its weights are broadcast before the first of several steps in one execution."""

    def make(seed):
        initializer = keras.initializers.Constant(0.1 + seed)
        return keras.Sequential(
            [keras.layers.Dense(1, kernel_initializer=initializer, name="out")], name="net"
        )

    model, alone, data = make(hvd.rank()), make(0), make_data(4)
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse", steps_per_execution=4)
    alone.compile(keras.optimizers.SGD(0.1), "mse")
    fit_own(model, data, hvd.rank(), callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    fit_joined(alone, data)
    assert_weights(hvd, model, alone)


@pytest.mark.parametrize("passes", [1, pytest.param(2, marks=pytest.mark.slow)])
@on_keras(quick=["torch", "jax", "tensorflow"])
def test_batch_weights(keras, hvd, passes):
    """Targets of 0 are padding. One batch has nothing else, so its mean is NaN."""
    ops, (x, y) = ops_of(keras), make_data(4)
    y[y < -0.3] = y[1, 0] = 0

    def loss(targets, outputs, optimizer=None):
        is_item = ops.cast(targets != 0, "float32")
        total = ops.sum if is_keras_3(keras) else ops.reduce_sum
        if optimizer is not None:
            optimizer.set_batch_weight(total(is_item))
        return total(is_item * (outputs - targets) ** 2) / total(is_item)

    model, alone = make_model(keras), make_model(keras)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), backward_passes_per_step=passes)
    model.compile(optimizer, lambda targets, outputs: loss(targets, outputs, optimizer))
    alone.compile(keras.optimizers.SGD(0.1), loss)
    fit_own(model, (x, y), hvd.rank())
    fit_joined(alone, (x, y), passes)
    assert_weights(hvd, model, alone)


@pytest.mark.parametrize("is_scaled", [True, pytest.param(False, marks=pytest.mark.slow)])
@on_keras(quick=["torch", "tf_keras"])
def test_local_layers(keras, hvd, is_scaled):
    data, rank = make_data(1), hvd.rank()
    model, start = make_model(keras), make_model(keras).get_weights()
    local = model.get_layer("out")
    optimizer = hvd.PartialDistributedOptimizer(
        keras.optimizers.SGD(0.1), local_layers=local, scale_local_gradients=is_scaled
    )
    model.compile(optimizer, "mse")
    broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=local.weights)
    fit_own(model, data, rank, callbacks=[broadcast])

    x, y = (array[0].astype("float64") for array in data)
    kernel, bias, out_kernel, out_bias = start
    hidden = np.tanh(x @ kernel + bias)
    error = 2 * (hidden @ out_kernel + out_bias - y) / BATCH
    inner = error @ out_kernel.T * (1 - hidden**2)
    shared = [rows(x).T @ rows(inner) / 2, rows(inner).sum(0) / 2]
    own = [hidden[rank].T @ error[rank], error[rank].sum(0)]
    gradients = shared + [gradient / (2 if is_scaled else 1) for gradient in own]
    for weight, before, gradient in zip(model.get_weights(), start, gradients, strict=True):
        np.testing.assert_allclose(weight, before - 0.1 * gradient, atol=1e-5)


@on_keras("torch", *ON_TENSORFLOW, quick=["torch"])
def test_overflow_in_a_local_variable(keras, hvd):
    model, optimizer = make_model(keras), keras.optimizers.SGD(0.1)
    optimizer = keras.mixed_precision.LossScaleOptimizer(hvd.DistributedOptimizer(optimizer))
    optimizer.register_local_var(model.weights[-1])
    gradients = [np.ones(each.shape, "float32") for each in model.weights]
    gradients[-1][:] = np.inf if hvd.rank() == 1 else 1
    tensors = map(ops_of(keras).convert_to_tensor, gradients)
    optimizer.apply_gradients(zip(tensors, model.weights, strict=True))
    assert_weights(hvd, model, make_model(keras), 0)


@on_keras(quick=[])
def test_process_set_of_one_rank(keras, hvd):
    first = hvd.add_process_set([0])
    model, alone, data = make_model(keras), make_model(keras), make_data(2)
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), process_set=first), "mse")
    alone.compile(keras.optimizers.SGD(0.1), "mse")
    for each in model, alone:
        fit_own(each, data, hvd.rank())
    for own, expected in zip(model.get_weights(), alone.get_weights(), strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-6)


@on_keras(quick=["torch"])
def test_a_rank_with_fewer_batches_joins(keras, hvd):
    model, alone, (x, y) = make_model(keras), make_model(keras), make_data(3)
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
    fit_own(model, (x[: 2 + hvd.rank()], y[: 2 + hvd.rank()]), hvd.rank())
    hvd.broadcast_variables(model.weights, int(hvd.join()))
    alone.compile(keras.optimizers.SGD(0.1), "mse")
    sample_weight = np.ones((3, 2, BATCH), "float32")
    sample_weight[2, 0] = 0
    fit_joined(alone, (x, y), sample_weight=sample_weight.ravel())
    assert_weights(hvd, model, alone)


@on_keras(quick=[])
def test_compression_on_one_host_changes_nothing(keras, hvd):
    wrap = {"compression": hvd.Compression.int8, "gradient_predivide_factor": 2.0, "groups": 2}
    scaled = keras.mixed_precision.LossScaleOptimizer
    compare(keras, hvd, lambda: scaled(keras.optimizers.SGD(0.1)), wrap)

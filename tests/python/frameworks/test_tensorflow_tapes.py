"""Training with the distributed tapes, against one process on the combined batch."""

import gc
import re
import warnings

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_modes import (
    assert_close,
    everyones,
    modes,
    needs_xla,
    numbers,
    on_ranks,
    without_session,
    wrap,
)

import roundel.tensorflow as hvd
from live_jobs import own_counter
from roundel.tensorflow import _dense, _gradients


class Model:
    """An embedding, whose gradient is sparse, and a layer of Keras."""

    def __init__(self, seed=0):
        self.table = tf.Variable(numbers(7, 3, rank=seed) / 5, name="table")
        self.layer = tf.keras.layers.Dense(2, name="layer")
        self.layer.build((None, 3))
        self.layer.kernel.assign(numbers(3, 2, rank=seed) / 5)
        self.unused = tf.Variable(1.0)
        self.variables = [self.table, *self.layer.weights, self.unused]

    def loss(self, tokens):
        return tf.reduce_mean(tf.square(self.layer(tf.gather(self.table, tokens)) - 1))

    def step(self, tokens, distribute=hvd.DistributedGradientTape, weight=None):
        with tf.GradientTape() as tape:
            loss = self.loss(tokens)
        tape = distribute(tape)
        if weight is not None:
            tape.set_batch_weight(weight)
        *gradients, none = tape.gradient(loss, self.variables)
        assert none is None
        for variable, gradient in zip(self.variables, gradients, strict=False):
            variable.assign_sub(0.1 * tf.convert_to_tensor(gradient))

    def weights(self):
        return [variable.numpy() for variable in self.variables]


def batch(step, rank, rows=4):
    return (np.arange(rows) * (rank + 1) + step) % 7


def one_process(steps, ranks=range(3), rows=lambda rank: 4):
    model = Model()
    for step in range(steps):
        model.step(np.concatenate([batch(step, r, rows(r)) for r in ranks]), lambda tape: tape)
    return model.weights()


@without_session
@on_ranks()
def test_steps_are_counted_for_monitoring(mode):
    step = wrap(mode, Model().step)
    for number in range(3):
        step(batch(number, hvd.rank()))
    assert own_counter("steps") == 3
    hvd.barrier()


@without_session
@on_ranks()
def test_training_equals_one_process(mode):
    model = Model(seed=hvd.rank())
    hvd.broadcast_variables(model.variables, 0)
    step = wrap(mode, model.step)
    for number in range(4):
        step(tf.constant(batch(number, hvd.rank())))
    assert_close(model.weights(), one_process(4))


class Flattening(hvd.Compression.none):
    @staticmethod
    def compress(tensor):
        return tf.cast(tf.reshape(tensor, [-1]), tf.float64), tf.shape(tensor)

    @staticmethod
    def decompress(tensor, ctx):
        return tf.cast(tf.reshape(tensor, ctx), tf.float32)


@on_ranks()
def test_options_that_leave_the_result_alone():
    expected = one_process(3)
    for options in (
        lambda _: {"sparse_as_dense": True},
        lambda _: {"gradient_predivide_factor": 4.0},
        lambda _: {"compression": Flattening},
        lambda _: {"compression": hvd.Compression.int8},
        lambda _: {"groups": 2},
        lambda model: {"groups": [model.layer.weights]},
    ):
        model = Model()
        for step in range(3):
            model.step(
                batch(step, hvd.rank()),
                lambda tape, o=options(model): hvd.DistributedGradientTape(tape, **o),  # noqa: B008
            )
        assert_close(model.weights(), expected)


@without_session
@on_ranks()
def test_batch_weights(mode):
    model, rows = Model(), 2 * hvd.rank()  # Rank 0's loss is NaN.
    step = wrap(mode, lambda tokens, weight: model.step(tokens, weight=weight))
    for number in range(3):
        step(tf.constant(batch(number, hvd.rank(), rows)), tf.constant(rows))
    assert_close(model.weights(), one_process(3, rows=lambda rank: 2 * rank))
    with pytest.raises(tf.errors.OpError, match=r"batch_weight.*rank 2"):
        step(tf.constant(batch(0, hvd.rank(), rows)), tf.constant(1 - hvd.rank()))


def linear_tape(variables, **options):
    """Each variable's own gradient is `numbers`."""
    with tf.GradientTape(**options) as tape:
        loss = sum(tf.reduce_sum(each * numbers(*each.shape)) for each in variables)
    return tape, loss


@on_ranks()
def test_a_batch_weight_lasts_as_long_as_the_recording():
    variable = tf.Variable(tf.ones(2))
    for persistent in True, False:
        tape, loss = linear_tape([variable], persistent=persistent)
        tape = hvd.DistributedGradientTape(tape)
        tape.set_batch_weight(hvd.rank())
        for _ in range(2 if persistent else 1):
            assert_close(tape.gradient(loss, variable), np.average(everyones(2), 0, range(3)))
    with tape:
        loss = variable * numbers(2)
    assert_close(tape.gradient(loss, variable), everyones(2).mean(0))
    with tape:
        loss = variable * numbers(2)
    tape.set_batch_weight(tf.shape(numbers(4, 2)))
    with pytest.raises(ValueError, match="batch weight must be one number"):
        tape.gradient(loss, variable)


@on_ranks()
def test_ops_and_structures():
    a, b = tf.Variable(tf.ones(3)), tf.Variable(tf.ones(2))
    tape, loss = linear_tape([a], persistent=True)
    summing = hvd.DistributedGradientTape(tape, op=hvd.Sum)
    greatest = hvd.DistributedGradientTape(summing, op=hvd.Max)
    assert isinstance(summing, tf.GradientTape)
    assert_close(summing.gradient(loss, a), everyones(3).sum(0))
    assert_close(greatest.gradient(loss, {"a": a})["a"], everyones(3).max(0))
    assert_close(summing.gradient(loss, (a, b), None, "zero"), [everyones(3).sum(0), np.zeros(2)])
    assert_close(summing.jacobian(loss, a, experimental_use_pfor=False), numbers(3))
    combined = hvd.DistributedGradientTape(tape, op=hvd.Adasum).gradient(loss, [a])
    assert_close(combined, [hvd.allreduce(numbers(3), op=hvd.Adasum)])

    x = tf.constant(numbers(2))
    with tf.GradientTape() as outer:
        outer.watch(x)
        with hvd.DistributedGradientTape(tf.GradientTape()) as inner:
            inner.watch(x)
            cubes = x**3
        slope = inner.gradient(cubes, x)
    assert_close([slope, outer.gradient(slope, x)], [(3 * everyones(2) ** 2).mean(0), 6 * x])


@without_session
@on_ranks()
def test_local_variables(mode):
    shared, layer = tf.Variable(tf.ones(2)), tf.keras.layers.Dense(hvd.rank() + 1, use_bias=False)
    layer.build((None, 2))
    sources = [layer.kernel, shared]

    def run(scales):
        tape, loss = linear_tape(sources)
        tape = hvd.PartialDistributedGradientTape(
            tape, local_layers=layer, scale_local_gradients=scales
        )
        [(first, local)], [(second, reduced)] = tape.get_local_and_global_gradients(loss, sources)
        assert first is layer.kernel and second is shared
        return local, reduced

    own, mean = numbers(2, hvd.rank() + 1), everyones(2).mean(0)
    assert_close(wrap(mode, run)(True), [own / 3, mean])
    assert_close(wrap(mode, run)(False), [own, mean])


@modes("eager", "function")
@on_ranks()
def test_process_sets(mode):
    pair, model = hvd.add_process_set([0, 2]), Model()
    step = wrap(
        mode, lambda x: model.step(x, lambda t: hvd.DistributedGradientTape(t, process_set=pair))
    )
    for number in range(3):
        step(tf.constant(batch(number, hvd.rank())))
    assert_close(model.weights(), one_process(3, [0, 2] if pair.included() else [1]))
    hvd.barrier()


@on_ranks()
def test_two_tapes_in_any_order():
    first, second = tf.Variable(tf.ones(2)), tf.Variable(tf.zeros(2))

    def gradient_of(variable, factor):
        tape, loss = linear_tape([variable])
        return hvd.DistributedGradientTape(tape).gradient(loss, variable, tf.constant(factor))

    @tf.function(autograph=False)
    def run():
        early = gradient_of(first, 1.0)
        with tf.control_dependencies([early] if hvd.rank() == 0 else []):
            return early, gradient_of(second, 2.0)

    for _ in range(20):
        assert_close(run(), [everyones(2).mean(0), 2 * everyones(2).mean(0)])


@without_session
@pytest.mark.parametrize("name", ["table", "kernel"])
@on_ranks()
def test_replicas_that_differ_are_an_error(mode, name):
    model = Model()
    step, tokens = wrap(mode, model.step), tf.constant(batch(0, hvd.rank()))
    changed = model.table if name == "table" else model.layer.kernel
    changed.assign(changed + (1 if hvd.rank() == 2 else 0))
    step(tokens)  # Horovod's programs broadcast after this one.
    with pytest.raises(tf.errors.FailedPreconditionError, match=rf"{name}.*' differ.*tapes.py:"):
        step(tokens)
    hvd.broadcast_variables(model.variables, 0)
    for _ in range(3):
        step(tokens)


@without_session
@pytest.mark.parametrize("is_sparse", [False, True])
@on_ranks()
def test_a_nan_is_traced_to_its_source(mode, is_sparse):
    good, bad = tf.Variable(tf.ones(2), name="good"), tf.Variable(tf.ones((4, 2)), name="bad")

    def run(factor):
        with tf.GradientTape() as tape:
            used = tf.gather(bad, [1]) if is_sparse else bad
            loss = tf.reduce_sum(good) + tf.reduce_sum(used * factor)
        return hvd.DistributedGradientTape(tape).gradient(loss, [good, bad])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wrap(mode, run)(tf.constant(np.nan if hvd.rank() == 1 else 1.0))
        hvd.barrier()
    assert [w for w in caught if re.search(r"tape\.bad.*rank 1.*\(at \S+:\d+\)", str(w.message))]


@on_ranks()
def test_ranks_that_differ_in_their_sources():
    variables = [tf.Variable(tf.ones(2), name=f"rank{hvd.rank()}"), tf.Variable(tf.ones(3))]
    tape, loss = linear_tape(variables, persistent=True)
    tape = hvd.DistributedGradientTape(tape)
    with pytest.raises(tf.errors.FailedPreconditionError, match="rank0"):
        tape.gradient(loss, variables)
    with pytest.raises(tf.errors.FailedPreconditionError):
        tape.gradient(loss, variables[: 1 + hvd.rank() % 2], use_generic_names=True)
    means = [everyones(2).mean(0), everyones(3).mean(0)]
    assert_close(tape.gradient(loss, variables, use_generic_names=True), means)


@on_ranks()
def test_a_rank_without_any_gradient_is_an_error():
    variable = tf.Variable(1.0, name="unused_on_rank_1")
    with tf.GradientTape() as tape:
        loss = tf.constant(0.0) if hvd.rank() == 1 else 2 * variable
    with pytest.raises(tf.errors.FailedPreconditionError, match="no gradients"):
        hvd.DistributedGradientTape(tape).gradient(loss, [variable])


@on_ranks()
def test_an_embedding_that_only_one_rank_uses():
    table = tf.Variable(tf.ones((2, 3)), name="table")
    with tf.GradientTape() as tape:
        loss = tf.gather(table, [1]) if hvd.rank() == 1 else tf.ones(1)
    gradient = hvd.DistributedGradientTape(tape).gradient(loss, table, unconnected_gradients="zero")
    assert_close(gradient, np.repeat([[0], [1 / 3]], 3, 1))


@on_ranks()
def test_new_tapes_share_one_plan_which_is_freed_with_the_variables():
    def states_after_step(model):
        model.step(batch(0, 0))
        return list(_gradients._shared.values())

    gc.collect()
    earlier, model = list(_gradients._shared.values()), Model()
    first = states_after_step(model)
    assert len(first) == len(earlier) + 1
    assert states_after_step(model) == first
    del model
    gc.collect()
    assert list(_gradients._shared.values()) == earlier


@needs_xla
@modes("eager", "function")
@on_ranks()
def test_the_compiled_path_that_a_gpus_gradients_take(mode):
    model, before = Model(), _dense._compiled.cache_info().misses
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_dense, "_is_gpu", lambda _: True)
        step = wrap(mode, model.step)
        for number in range(3):
            step(tf.constant(batch(number, hvd.rank())))
    assert _dense._compiled.cache_info().misses == before + 1
    assert_close(model.weights(), one_process(3))


@modes("eager", "function")
@on_ranks()
def test_a_rank_that_has_joined(mode):
    model = Model()
    for step in range(3 if hvd.rank() == 1 else 2):
        model.step(batch(step, hvd.rank()), weight=4)
    hvd.broadcast_variables(model.variables, int(wrap(mode, hvd.join)()))
    alone = Model()
    for step, ranks in enumerate([range(3), range(3), [1], range(3), range(3)]):
        alone.step(np.concatenate([batch(step, rank) for rank in ranks]), lambda tape: tape)
        if step > 2:
            model.step(batch(step, hvd.rank()))
    assert_close(model.weights(), alone.weights())


@on_ranks()
def test_bad_options():
    variable = tf.Variable(1.0)
    for options, problem in [
        ({"op": hvd.Sum, "gradient_predivide_factor": 2}, "needs op=Average"),
        ({"op": hvd.Max, "compression": hvd.Compression.int8}, "int8 needs"),
        ({"groups": 0}, "positive integer"),
        ({"groups": [variable]}, "lists of variables"),
        ({"groups": [[variable], [variable]]}, "more than once"),
        ({"local_layers": [variable]}, "must be Keras layers"),
        ({"device_dense": hvd.Compression.fp16}, "pass options by keyword"),
        ({"process_set": [0]}, "must be a ProcessSet"),
    ]:
        with pytest.raises(ValueError, match=problem):
            hvd.PartialDistributedGradientTape(tf.GradientTape(), **options)
    with pytest.raises(ValueError, match=r"expected a tf\.GradientTape"):
        hvd.DistributedGradientTape(None)

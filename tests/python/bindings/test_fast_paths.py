"""The native fast paths behave like the general path."""

import gc
import inspect
import itertools
import pickle
import pydoc
import sys
import time
import typing
import weakref
from pathlib import Path

import numpy as np
import pytest

import roundel.numpy as rd
from answers import all_inputs, assert_equal, data, each_framework, interface, reduction
from harness import on_ranks

each_form = pytest.mark.parametrize("form", ["allreduce_", "allreduce_async_"])


def blocking(form):
    function = getattr(rd, form)
    if form == "allreduce_":
        return function
    return lambda *args, **keywords: rd.synchronize(function(*args, **keywords))


@each_form
def test_the_native_wrapper_looks_like_its_function(form):
    function = getattr(rd, form)
    assert list(inspect.signature(function).parameters) == [
        *("tensor", "average", "name", "op"),
        *("prescale_factor", "postscale_factor", "process_set"),
    ]
    assert function.__name__ == form
    assert typing.get_type_hints(function)["process_set"] is rd.ProcessSet
    assert function.__doc__ in pydoc.render_doc(function)
    assert pickle.loads(pickle.dumps(function)) is weakref.ref(function)() is function
    holder = type("Holder", (), {"method": function})
    assert holder.method is function
    assert isinstance(holder().method.__self__, holder)


@each_form
@on_ranks(2, transports=["shm"])
def test_every_way_to_pass_arguments(form):
    call, everyone = blocking(form), rd.global_process_set
    alone = [rd.add_process_set([rank]) for rank in range(2)][rd.rank()]
    built_keyword = "".join(["o", "p"])
    # The ranks hold 2 and 4.
    cases = [
        (3, (), {}),
        (3, (None, None, None), {}),
        (4, (None, "größe", rd.Max), {}),
        (4, (None, np.str_("n"), rd.Max, 1.0, 1.0, everyone), {}),
        (12, (None, "n", rd.Product, 0.5, 6.0), {}),
        (12, (), {"postscale_factor": 6.0, "op": rd.Product, "prescale_factor": 0.5}),
        (96, (), {"op": rd.Product, "prescale_factor": 2, "postscale_factor": np.float32(3)}),
        (6, (), {built_keyword: rd.Sum}),
        (2 + 2 * rd.rank(), (), {"op": rd.Sum, "process_set": alone}),
    ]
    for expected, args, keywords in cases:
        own = np.full(3, 2.0 + 2 * rd.rank())
        assert call(own, *args, **keywords) is own
        assert own.tolist() == [expected] * 3
    assert call(name="n", tensor=np.ones(1), op=rd.Sum) == 2


@each_form
@on_ranks(1, transports=["shm"])
def test_wrong_calls_get_the_general_errors(form):
    function, x = getattr(rd, form), np.ones(2)
    cases = [
        ("missing 1 required", (), {"name": "n"}),
        ("multiple values", (x, None, "n"), {"name": "n"}),
        ("unexpected keyword", (x,), {"nmae": "n"}),
        ("positional arguments", (x, None, None, None, 1.0, 1.0, rd.global_process_set, 0), {}),
        ("not a name", (x,), {"name": 7}),
        ("not a name", (x,), {"name": "\udc80"}),
        ("True is not a reduce op", (x,), {"op": True}),
        ("not a reduce op", (x,), {"op": 2**70}),
        ("6 is not a reduce op", (x,), {"op": 6}),
        ("incompatible", (x,), {"prescale_factor": None}),
        ("must be a ProcessSet", (x,), {"process_set": None}),
        ("cannot use this str", ("text",), {}),
    ]
    for message, args, keywords in cases:
        with pytest.raises((TypeError, ValueError), match=message) as general:
            function.__wrapped__(*args, **keywords)
        with pytest.raises(general.type) as fast:
            function(*args, **keywords)
        assert str(fast.value) == str(general.value)
    rd.shutdown()
    with pytest.raises(ValueError, match="has not been initialized"):
        function(x)


def fast_paths(module):
    """Yield each collective with a fast path: its name, its wrapper and its Python function."""
    for name, wrapper in sorted(vars(module).items()):
        if inspect.ismethod(wrapper) and hasattr(wrapper, "__wrapped__"):
            yield name, wrapper, wrapper.__wrapped__.__get__(wrapper.__self__)
        elif type(wrapper) is type(rd.allreduce_):
            yield name, wrapper, wrapper.__wrapped__


def outcome(module, name, function, tensor, keywords):
    """Return everything that a program could observe about a call."""

    def describe(value):
        if isinstance(value, list | tuple):
            return type(value), [describe(each) for each in value]
        if value is None:
            return None
        strides = value.strides if isinstance(value, np.ndarray) else value.stride()
        return type(value), value.dtype, tuple(value.shape), strides, value.tolist()

    try:
        value = function([tensor(), tensor()] if "grouped" in name else tensor(), **keywords)
        return describe(module.synchronize(value) if "async" in name else value)
    except (TypeError, ValueError) as error:
        return type(error), str(error)


@each_framework
@on_ranks(2, transports=["shm"])
def test_every_collective_agrees_with_its_general_path(framework):
    module, wrap = interface(framework)
    rank, values = rd.rank(), data(rd.rank(), (4, 3))
    alone = [rd.add_process_set([each]) for each in range(2)][rank]
    tensors = [
        lambda: wrap(values),
        lambda: wrap(values).T,
        lambda: wrap(values)[:0],
        lambda: wrap(values > 0),
        lambda: wrap(values[0, 0]),
        lambda: wrap(values + 1j).conj(),
        lambda: wrap(values + 1j).conj().imag[..., None],
        lambda: values.astype(">f4"),
        lambda: np.frombuffer(bytearray(b"." + values.tobytes()), "float32", offset=1),
        lambda: (1.0, 2.0),
    ]
    options = [
        {},
        {"name": "n", "op": rd.Max, "prescale_factor": 2.0, "postscale_factor": 3.0},
        {"op": None},
        {"root_rank": None},
        {"root_rank": 2**40},
        {"process_set": alone, "root_rank": rank},
        {"process_set": rd.ProcessSet([0])},
    ]
    found = list(fast_paths(module))
    assert len(found) == 32
    for (name, wrapper, general), tensor, option in itertools.product(found, tensors, options):
        known = inspect.signature(wrapper).parameters
        keywords = {k: v for k, v in ({"root_rank": 1} | option).items() if k in known}
        expected = outcome(module, name, general, tensor, keywords)
        # The ranks take different paths, which must submit the same request.
        for function in wrapper, (wrapper, general)[rank]:
            assert outcome(module, name, function, tensor, keywords) == expected, (name, keywords)


@each_framework
@on_ranks(1, transports=["shm"])
def test_usual_calls_skip_the_python_function_and_leak_nothing(framework):
    module, wrap = interface(framework)
    tensor, entered = wrap([1.0, 2.0]), set()
    references = sys.getrefcount(tensor)
    for name, wrapper, general in fast_paths(module):
        assert inspect.signature(wrapper) == inspect.signature(general)
        assert pickle.loads(pickle.dumps(wrapper)).__name__ == name
        root = [0] if "root_rank" in inspect.signature(wrapper).parameters else []
        sys.setprofile(lambda frame, *_: entered.add(frame.f_code.co_name))
        value = wrapper([tensor] if "grouped" in name else tensor, *root, name="n")
        sys.setprofile(None)
        value = module.synchronize(value) if "async" in name else value
        assert name not in entered
    del value
    module.barrier()
    assert sys.getrefcount(tensor) == references


@on_ranks(1, transports=["shm"])
def test_handles_and_names_in_any_number_and_order():
    random = np.random.default_rng(0)
    open_, used = {}, set()
    for step, count in enumerate([3, 700, 10, 9000, 40]):
        for index in range(count):
            array, name = np.zeros(1), f"{step}.{index}".ljust(index % 40, "x")
            handle = rd.allreduce_async_(array, name=name)
            assert handle not in used
            used.add(handle)
            open_[handle] = array
            if index == count // 2:
                taken = name
        with pytest.raises(ValueError, match="already in flight"):
            rd.allreduce_async_(np.zeros(1), name=taken)
        # Two stay pending each time, so that later handles have to skip their slots.
        for handle in random.permutation(list(open_))[2 * (step + 1) :].tolist():
            assert rd.synchronize(handle) is open_.pop(handle)
        assert all(rd.synchronize(handle) is None for handle in [0, -1, *used - open_.keys()])
    assert all(rd.synchronize(handle) is array for handle, array in open_.items())


@on_ranks(2, 3, settings={"ROUNDEL_BATCH_DELAY_US": "1000000"})
def test_ranks_whose_submission_orders_share_a_prefix():
    inputs = [all_inputs(3, "int64", seed=index) for index in range(9)]
    for alike in 9, 9, 5, 1, 0, 9:
        order = [*range(alike), *np.roll(range(alike, 9), rd.rank()).tolist()]
        own = [each[rd.rank()].copy() for each in inputs]
        handles = {i: rd.allreduce_async_(own[i], name=f"t{i}", op=rd.Sum) for i in order}
        for index, each in enumerate(inputs):
            assert_equal(rd.synchronize(handles[index]), reduction(each, rd.Sum))


@on_ranks(2, transports=["shm"])
def test_a_borrowed_tensor_outlives_the_programs_reference():
    import torch

    import roundel.torch as hvd

    def submit(index):
        base = torch.arange(24.0).add(index).view(2, 3, 4)
        view = [base, base[1], base[:, 1], base.transpose(0, 2), base[1, 2, 3]][index % 5]
        return 2 * view, weakref.ref(view), hvd.allreduce_async_(view, op=hvd.Sum)

    # Rank 0's operations cannot finish until it has dropped its tensors and reused freed memory.
    if hvd.rank() == 1:
        hvd.allreduce_(torch.zeros(1), name="dropped")
    submitted = [submit(index) for index in range(50)]
    if hvd.rank() == 0:
        gc.collect()
        fillers = [torch.full((24,), -1.0) for _ in range(100)]
        hvd.allreduce_(fillers[0][:1], name="dropped")
    for expected, tensor, handle in submitted:
        assert torch.equal(hvd.synchronize(handle), expected)
        assert tensor() is None

    refused = {
        "sparse": torch.eye(2).to_sparse(),
        "float8": torch.zeros(2, dtype=torch.float8_e4m3fn),
        "meta|neither": torch.zeros(2, device="meta"),
        "share memory": torch.zeros(1).expand(3),
        "resolve_conj": torch.tensor([1j]).conj(),
        "resolve_neg": torch.tensor([1j]).conj().imag,
        "lazily negated": torch.tensor([1j, 2j]).conj().imag.unsqueeze(-1),
    }
    for message, tensor in refused.items():
        with pytest.raises(ValueError, match=message):
            hvd.allreduce_async_(tensor)


@on_ranks(2, transports=["shm"], settings={"ROUNDEL_BATCH_DELAY_US": "20000"})
def test_queued_operations_start_with_no_wait_or_poll():
    other = rd.add_process_set([1])
    for count, sets in (1, []), (3000, []), (200, [other] if other.included() else []):
        arrays = [np.ones(1) for _ in range(count + len(sets))]
        process_sets = [*sets, *[rd.global_process_set] * count]
        handles = [
            rd.allreduce_async_(array, op=rd.Sum, postscale_factor=3.0, process_set=members)
            for array, members in zip(arrays, process_sets, strict=True)
        ]
        deadline = time.monotonic() + 60
        while any(array == 1 for array in arrays):
            assert time.monotonic() < deadline
            time.sleep(0.005)
        for handle, members in zip(handles, process_sets, strict=True):
            assert rd.synchronize(handle) == (3 if members is other else 6)


@on_ranks(1, transports=["shm"], settings={"ROUNDEL_BATCH_DELAY_US": "1000000"})
def test_a_prompt_wait_leaves_the_background_thread_asleep():
    def sleeps():
        texts = [path.read_text() for path in Path("/proc/self/task").glob("*/status")]
        (status,) = [text for text in texts if text.startswith("Name:\troundel-engine\n")]
        return int(status.split("\nvoluntary_ctxt_switches:")[1].split()[0])

    time.sleep(0.2)
    before = sleeps()
    for _ in range(100):
        handle = rd.allreduce_async_(np.ones(1))
        time.sleep(0.001)
        rd.synchronize(handle)
    assert sleeps() - before < 20

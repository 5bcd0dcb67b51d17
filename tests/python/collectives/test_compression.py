"""Compressed reductions, compared with a model of their formats, and the bytes that they send."""

import json

import numpy as np
import pytest
import torch

import roundel.torch as hvd
from answers import all_inputs, assert_equal
from compressed import F32, Int8, cast_sum, move_to_hosts, to_bf16, to_fp16
from harness import assert_succeeded
from loops import shm
from testbed import needs_hosts, run_script_on_hosts

# The tests of residuals also have hosts with two ranks each.
LAYOUTS = {2: ["ab"], 3: ["abc", "aba"]}
AUTO = {"ROUNDEL_TRANSPORT": "auto", "ROUNDEL_CHUNK_BYTES": "16K"}
INT8 = hvd.Compression.int8


def each_layout():
    for layout in LAYOUTS[hvd.size()]:
        move_to_hosts(layout, **AUTO)
        yield layout


def own(inputs):
    return torch.tensor(inputs[hvd.rank()])


@shm(2, 3)
def test_casts_round_only_what_leaves_a_host():
    for layout in each_layout():
        for compression, narrow in (hvd.Compression.fp16, to_fp16), (hvd.Compression.bf16, to_bf16):
            for count in 12, 60000:
                inputs = all_inputs(count)
                expected = cast_sum(layout, inputs, narrow)
                options = {"compression": compression, "op": hvd.Sum}
                assert_equal(hvd.allreduce(own(inputs), **options), expected)
                share = np.split(expected, hvd.size())[hvd.rank()]
                assert_equal(hvd.reducescatter(own(inputs), **options), share)


@shm(2)
def test_one_host_is_not_compressed():
    tensor = own(all_inputs(3000))
    for compression in hvd.Compression.fp16, hvd.Compression.bf16, INT8:
        assert torch.equal(hvd.allreduce(tensor, compression=compression), hvd.allreduce(tensor))


@shm(2)
def test_the_alias_casts_every_input_as_horovod_does():
    import horovod.torch

    inputs = all_inputs(3000)
    result = hvd.allreduce(own(inputs), compression=horovod.torch.Compression.fp16, op=hvd.Sum)
    assert_equal(result, to_fp16(sum(map(to_fp16, inputs))))


@shm(2, 3)
def test_int8_follows_its_format_however_it_is_fused():
    shapes = [(1,), (255,), (0,), (256,), (257,), (), (31, 33), (20011,)]
    for layout in each_layout():
        inputs = [all_inputs(shape, seed=seed) for seed, shape in enumerate(shapes)]
        tensors = [own(values) for values in inputs]
        if hvd.rank() == 1:
            tensors[6] = tensors[6].T.contiguous().T
        expected = [
            Int8(layout, values[0].size).reduce(values, 3 / hvd.size()).reshape(values[0].shape)
            for values in inputs
        ]
        for groups in [[i] for i in range(8)], [range(8)], [[7, 0, 3], [6, 5, 4, 2, 1]]:
            for group in groups:
                results = hvd.grouped_allreduce(
                    [tensors[i] for i in group], compression=INT8, postscale_factor=3
                )
                for index, result in zip(group, results, strict=True):
                    assert_equal(result, expected[index])


@shm(2, 3)
def test_int8_at_the_limits_of_float32():
    magnitudes = F32([0, 1e-44, 1e-36, 1e-35, 1, 1e37, 1, 1, 1])
    for layout in each_layout():
        inputs = [(values * magnitudes[:, None]).ravel() for values in all_inputs((9, 256))]
        inputs[0][6 * 256], inputs[1][7 * 256 + 5] = np.nan, -np.inf
        result = hvd.allreduce(own(inputs), compression=INT8, op=hvd.Sum)
        assert_equal(result, Int8(layout, 9 * 256).reduce(inputs))
        assert result.view(9, 256).isnan().sum(1).tolist() == [0] * 6 + [256, 256, 0]


@shm(2)
def test_int8_leaves_other_types_alone_and_names_what_it_cannot_do():
    move_to_hosts("ab", **AUTO)
    for dtype in "float64", "float16", "int32", "complex64":
        tensor = own(all_inputs(300, dtype))
        assert torch.equal(hvd.allreduce(tensor, compression=INT8), hvd.allreduce(tensor))
    ones = torch.ones(4)
    with pytest.raises(hvd.RoundelInternalError, match="int8 serves only an allreduce"):
        hvd.reducescatter(ones, compression=INT8)
    with pytest.raises(hvd.RoundelInternalError, match="that sums or averages"):
        hvd.allreduce(ones, compression=INT8, op=hvd.Max)
    for lookalike in INT8(), type("Subclass", (INT8,), {}):
        with pytest.raises(ValueError, match="would compress nothing"):
            hvd.allreduce(ones, compression=lookalike)
    message = "the compression is (int8 on rank 0, but bf16|bf16 on rank 1, but int8)"
    with pytest.raises(hvd.RoundelInternalError, match=message):
        hvd.allreduce(ones, compression=[INT8, hvd.Compression.bf16][hvd.rank()])


@needs_hosts
def test_bytes_on_the_link_between_hosts():
    source = """
    import json, numpy as np, psutil, roundel.numpy as rd
    from roundel import _codes, _core
    rd.init()
    values = np.random.default_rng(rd.rank()).standard_normal(1 << 21, np.float32)
    sent = {}
    for name in "UNCOMPRESSED", "FP16", "BF16", "INT8":
        rd.barrier()
        before = psutil.net_io_counters(pernic=True)["eth0"].bytes_sent
        rd.barrier()
        code = getattr(_codes, name)
        _core.submit(_codes.ALLREDUCE, values, values, None, True, name, 0, compression=code)
        rd.barrier()
        after = psutil.net_io_counters(pernic=True)["eth0"].bytes_sent
        sent[name] = (after - before) / len(values)
    if rd.rank() == 0:
        print(json.dumps(sent))
    """
    result = run_script_on_hosts([2, 2], source, "--no-mpi")
    assert_succeeded(result)
    sent = json.loads(result.stdout[result.stdout.index("{") :].splitlines()[0])
    for name, payload in {"UNCOMPRESSED": 4, "FP16": 2, "BF16": 2, "INT8": 260 / 256}.items():
        assert payload <= sent[name] < 1.15 * payload, sent

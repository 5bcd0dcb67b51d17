"""Slips that could pass in silence, or hang."""

import numpy as np
import pytest
import torch

import roundel.numpy as rd
import roundel.torch as hvd
from harness import needs_mpi, on_ranks, run_script


@on_ranks(2, 3)
def test_a_tensor_that_is_twice_in_a_group_is_reduced_once():
    for count in (2, 300_000):
        tied = np.arange(count) + rd.rank()
        rd.grouped_allreduce_([tied, np.ones(5, tied.dtype), tied], op=rd.Sum)
        assert np.array_equal(tied, np.arange(count) * rd.size() + sum(range(rd.size())))


@on_ranks(1, transports=("shm",))
def test_arguments_of_the_wrong_kind_are_named():
    tensor = torch.ones(2)
    for op in (torch.distributed.ReduceOp.SUM, "sum", True):
        with pytest.raises(ValueError, match="is not a reduce op"):
            hvd.allreduce_(tensor, op=op)
    with pytest.raises(ValueError, match="3 is not a name"):
        hvd.allreduce_(tensor, name=3)
    with pytest.raises(ValueError, match="None is not a rank"):
        hvd.broadcast_(tensor, None)
    negated = (tensor * 2j).conj().imag
    with pytest.raises(ValueError, match="lazily negated"):
        hvd.allreduce_(negated)
    assert hvd.allreduce(negated).tolist() == [-2, -2]


@needs_mpi
def test_a_rank_that_never_calls_init_ends_the_job():
    source = """
    import os, time, roundel.numpy as rd
    rd.init() if os.environ["OMPI_COMM_WORLD_RANK"] == "0" else time.sleep(100)
    """
    done = run_script(2, source, "--start-timeout", "1", timeout=60)
    assert done.returncode != 0 and "not all ranks called init" in done.stderr

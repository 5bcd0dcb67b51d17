"""A rank that arrives after the others have timed out gets their error, not a result."""

import pytest

from harness import assert_succeeded, run_script


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("call", ["rd.allreduce(x)", "rd.synchronize(rd.allreduce_async(x))"])
def test_the_late_rank_gets_the_stall_error_too(transport, call, tmp_path):
    source = f"""
    import pathlib, time, numpy as np, pytest, roundel.numpy as rd
    rd.init()
    x, gave_up = np.ones(1), pathlib.Path({str(tmp_path / "gave up")!r})
    while rd.rank() == 1 and not gave_up.exists():
        time.sleep(0.05)
    with pytest.raises(RuntimeError, match="ROUNDEL_STALL_TIMEOUT has passed"):
        {call}
    gave_up.touch()
    """
    settings = {"ROUNDEL_STALL_TIMEOUT": "1", "ROUNDEL_TRANSPORT": transport}
    assert_succeeded(run_script(2, source, "--no-mpi", env=settings, timeout=60))

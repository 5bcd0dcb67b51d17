"""The programs in tests/horovod give the same outcomes on the alias as on Horovod 0.28.1."""

import importlib
import importlib.metadata
import json
import os
import shutil
from pathlib import Path

import pytest

import roundel
from harness import assert_succeeded, needs_mpi, run_command
from horovod_outcomes import ALIAS, PROGRAMS, agree, differences, needs_horovod, recorded

JOBS = {
    "everyday": (3, ["lifecycle", "training", "operations", "subsets"]),
    "communicators": (4, ["communicators", "timeline", "adasum"]),
}

WORKS = ["no error"]
# The alias's outcomes where they differ from Horovod's. docs/start/horovod.md lists them all.
DIFFERENCES = {
    "signature: allgather_object": ["obj name=None process_set=everyone"],
    "signature: SyncBatchNorm": [
        "num_features eps=1e-05 momentum=0.1 affine=True track_running_stats=True "
        "device=None dtype=None process_set=everyone"
    ],
    "before_init: allreduce": ["ValueError"],
    "before_init: barrier": ["ValueError"],
    "before_init: join": ["ValueError"],
    "before_init: bad process_sets": ["ValueError"],
    "before_init: gloo_built": [[True, True]],
    "init: first handle": [1025],
    "process_sets: use unregistered": ["ValueError"],
    "sparse: SGD as dense stays sparse": [False],
    "join: allgather": [None, None, *WORKS],
    # The ranks' gradients sum to [-4, 1, 1, -4], and two ranks tie in the first and last element.
    "gradient: Max": [
        [{"float64[2, 2]": [0.0, 0.0, 1.0, -2.0]}],
        [{"float64[2, 2]": [-2.0, 0.0, 0.0, -2.0]}],
        [{"float64[2, 2]": [-2.0, 1.0, 0.0, 0.0]}],
    ],
    "limit: torch.uint8": WORKS,
    "limit: torch.bool": WORKS,
    "limit: torch.bfloat16": WORKS,
    "limit: torch.complex64": WORKS,
    "limit: allgather of a scalar": WORKS,
    "limit: scatter by Max": WORKS,
    "limit: strides": WORKS,
    "limit: int64 splits": WORKS,
    "limit: generator": WORKS,
    "limit: SyncBatchNorm on a CPU": WORKS,
    "misuse: zero_grad with arguments": WORKS,
    "misuse: LBFGS": WORKS,
    "sets_from_communicators: added without dynamic": WORKS,
}


def outcomes(job, launcher, folder, path):
    """Run a job with the Python and the launcher in `folder`."""
    ranks, modules = JOBS[job]
    search_path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    start = [shutil.which(launcher, path=search_path), "-np", ranks]
    if folder == ALIAS and launcher == "mpirun":
        start += ["--allow-run-as-root", "--oversubscribe"]
    program = [folder / "python", PROGRAMS / "outcomes.py", path, *modules]
    assert_succeeded(run_command([*start, *program], env={"PATH": search_path}, timeout=280))
    return json.loads(path.read_text())


def assert_only_known_differences(ours, theirs):
    expected = {label: value for label, value in DIFFERENCES.items() if label in theirs}
    assert differences(ours, theirs) == expected


@needs_mpi
@pytest.mark.parametrize(
    ("job", "launcher"),
    [("everyday", "horovodrun"), pytest.param("communicators", "mpirun", marks=pytest.mark.slow)],
)
def test_against_recorded_outcomes(job, launcher, tmp_path):
    ours = outcomes(job, launcher, ALIAS, tmp_path / "alias.json")
    assert_only_known_differences(ours, recorded(job))


@needs_horovod
@pytest.mark.timeout(600)
@pytest.mark.parametrize("launcher", ["horovodrun", "mpirun"])
@pytest.mark.parametrize("job", JOBS)
def test_against_horovod_itself(job, launcher, tmp_path):
    latest = tmp_path / f"{job}.json"
    theirs = outcomes(job, launcher, Path(os.environ["REAL_HOROVOD"], "bin"), latest)
    assert_only_known_differences(outcomes(job, launcher, ALIAS, tmp_path / "alias.json"), theirs)
    assert agree(theirs, recorded(job)), f"the record is stale; copy {latest} over it"


def test_the_alias_adds_no_layer():
    import horovod.torch

    import roundel.torch

    shared = [name for name in dir(roundel.torch) if not name.startswith("_")]
    own = {name for name in shared if getattr(horovod.torch, name) != getattr(roundel.torch, name)}
    functions = {"DistributedOptimizer", "broadcast_optimizer_state"}
    assert own <= {*functions, "Compression", "compression", "elastic"}
    assert horovod.run is roundel.run


def test_mxnet_says_that_it_is_not_covered():
    with pytest.raises(ImportError, match=r"not covered.*install Horovod itself"):
        importlib.import_module("horovod.mxnet")


def test_roundel_alone_does_not_shadow_horovod():
    own = importlib.metadata.distribution("roundel")
    assert "horovodrun" not in own.entry_points.names
    assert not [file for file in own.files if file.parts[0] == "horovod"]
    assert f"roundel=={roundel.__version__}" in importlib.metadata.requires("horovod")
    assert importlib.metadata.version("horovod") == f"0.28.1+roundel.{roundel.__version__}"

"""Runs the backend tests in PyTorch's wheel, and prints each one's outcome as a line of JSON.

usage: python -m c10d_suite BACKEND [TEST...]

The suite decides its skips while it is imported, so it is imported as for Gloo. The ranks are
forked from this process, which saves importing PyTorch for each of them.
"""

import datetime
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import unittest
from pathlib import Path

RANKS = 3
SECONDS_PER_TEST = 90
SKIPPED = 77
# Gloo passes these, and Roundel does not, since they look for Gloo's own words.
GLOOS_WORDING = {
    "test_ddp_logging_data_cpu": "it wants the backend's name, and PyTorch logs 'custom' for any "
    "backend that it does not ship",
    "test_monitored_barrier_gloo": "Gloo's rank 2 blames rank 0, where Roundel's names the "
    "missing rank",
    "test_monitored_barrier_gloo_rank_0_timeout": "Gloo's rank 0 blames itself for a timeout of "
    "zero, where Roundel's names the ranks that it has not heard from",
}


class AlsoGloo(str):
    """A backend's name, for which the suite's tests take the branches that they take for Gloo."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("gloo", str(self))


def load_suite(backend, folder):
    os.environ.update(
        BACKEND="gloo",
        WORLD_SIZE=str(RANKS),
        TEMP_DIR=str(folder),
        INIT_METHOD=f"file://{folder}/second-store",
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
    )
    module = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    # Every rank would import these.
    for name in ("torch._dynamo", "torch.profiler", "roundel.torch.distributed"):
        importlib.import_module(name)
    module.BACKEND = AlsoGloo(backend)
    for backends in (
        module.PROFILING_SUPPORTED_BACKENDS,
        module.SEND_RECV_PROFILING_SUPPORTED_BACKENDS,
    ):
        backends.append(backend)

    class Suite(module.TestDistBackend, module.DistributedTest._DistTestBase):
        pass

    return module, Suite


def run_rank(module, case, rank, folder):
    log = os.open(folder / f"rank{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    case.rank, case.file_name = rank, str(folder / "store")
    limit = datetime.timedelta(seconds=SECONDS_PER_TEST / 2)
    skip_codes = [skip.exit_code for skip in module.TEST_SKIPS.values()]
    try:
        module.dist.init_process_group(str(module.BACKEND), case.init_method, limit, RANKS, rank)
        case._barrier()
        getattr(case, case._testMethodName)()
        case._barrier()
        module.dist.destroy_process_group()
        status = 0
    except unittest.SkipTest:
        status = SKIPPED
    except SystemExit as exit_request:
        status = SKIPPED if exit_request.code in skip_codes else 1
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)


def run_test(module, case, folder):
    """Return "passed", "skipped", or the ranks' output."""
    method = getattr(case, case._testMethodName)
    if getattr(method, "__unittest_skip__", False) or hasattr(method, "_skipped_reason"):
        return "skipped"
    for name in ("store", "second-store"):
        (folder / name).unlink(missing_ok=True)
    for name in ("barrier", "test_dir"):
        (folder / name).mkdir(exist_ok=True)
    module.Barrier.init()
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(module, case, r, folder)) for r in range(RANKS)]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + SECONDS_PER_TEST
    for rank in ranks:
        rank.join(max(deadline - time.monotonic(), 0))
        rank.kill()
        rank.join()
    statuses = {rank.exitcode for rank in ranks}
    if statuses <= {0, SKIPPED}:
        return "skipped" if SKIPPED in statuses else "passed"
    logs = [(folder / f"rank{rank}.log").read_text()[-3000:] for rank in range(RANKS)]
    return "\n".join([f"the ranks ended with {statuses}", *logs])


def main(backend, *names):
    with tempfile.TemporaryDirectory() as folder:
        module, suite = load_suite(backend, Path(folder))
        left_out = {} if backend == "gloo" else GLOOS_WORDING
        everything = unittest.defaultTestLoader.getTestCaseNames(suite)
        for name in names or [name for name in everything if name not in left_out]:
            start = time.monotonic()
            outcome = run_test(module, suite(name), Path(folder))
            seconds = round(time.monotonic() - start, 1)
            print(json.dumps({"test": name, "outcome": outcome, "seconds": seconds}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

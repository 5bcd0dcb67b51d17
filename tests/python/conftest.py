import os
import signal

import pytest

import harness

# The quick tier: a sample of every layer, from files that start few processes.
QUICK_FILES = {
    "test_bad_input",
    "test_data_movement",
    "test_distributed_work",
    "test_elastic_state",
    "test_join",
    "test_launcher_input",
    "test_links",
    "test_membership",
    "test_non_finite",
    "test_optimizer",
    "test_optimizer_autograd",
    "test_process_sets",
    "test_reductions",
    "test_report_dumps",
    "test_run_function",
    "test_start_up",
    "test_stored_formats",
    "test_summary",
    "test_tensor_adapters",
    "test_torch",
}


def pytest_configure():
    """Under nohup or in the background, pytest and all its children would ignore these signals."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in signal.SIGHUP, signal.SIGQUIT:
        signal.signal(number, signal.SIG_DFL)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep a file's tests in one process, unless they are marked as `harness.shares_pools`."""
    for item in items:
        if item.path.stem in QUICK_FILES:
            item.add_marker(pytest.mark.quick)
        if item.get_closest_marker("xdist_group") is None:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_runtest_setup(item):
    """Enforce `harness.requires`. The GPU bundle runs on bare machines, so there it skips."""
    give_up = pytest.skip if "SKIP_MISSING_DEPENDENCIES" in os.environ else pytest.fail
    for mark in item.iter_markers("requires"):
        is_present, dependency = mark.args
        if not is_present:
            give_up(f"this test needs {dependency}")


@pytest.fixture(scope="session", autouse=True)
def _jobs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROUNDEL_DUMP_DIR", str(tmp_path_factory.mktemp("dumps")))
        yield
        harness.close_pools()

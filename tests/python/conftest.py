import os

import pytest

import harness


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep a file's tests in one process, unless they are marked as `harness.shares_pools`."""
    for item in items:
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

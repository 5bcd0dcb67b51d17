import pytest

import harness


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep a file's tests in one process, unless they are marked as `harness.shares_pools`."""
    for item in items:
        if item.get_closest_marker("xdist_group") is None:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def _jobs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROUNDEL_DUMP_DIR", str(tmp_path_factory.mktemp("dumps")))
        yield
        harness.close_pools()

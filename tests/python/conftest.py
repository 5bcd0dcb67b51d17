import pytest

import harness


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep a file's tests in one process. Those on pools share one, and its imports of PyTorch."""
    for item in items:
        if item.get_closest_marker("xdist_group") is None:
            shares_pools = {"run_on_ranks", "torch"} <= vars(item.module).keys()
            item.add_marker(pytest.mark.xdist_group("pools" if shares_pools else item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def _jobs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROUNDEL_DUMP_DIR", str(tmp_path_factory.mktemp("dumps")))
        yield
        harness.close_pools()

import pytest

import harness


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep a file's tests in one process, and with them all whose pools must import PyTorch."""
    sources = {path: path.read_text() for path in {item.path for item in items}}
    for item in items:
        source = sources[item.path]
        shares_pools = "import torch" in source and "on_ranks" in source
        item.add_marker(pytest.mark.xdist_group("torch" if shares_pools else item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def _jobs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROUNDEL_DUMP_DIR", str(tmp_path_factory.mktemp("dumps")))
        yield
        harness.close_pools()

import pytest

import harness


@pytest.fixture(scope="session", autouse=True)
def _jobs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROUNDEL_DUMP_DIR", str(tmp_path_factory.mktemp("dumps")))
        yield
        harness.close_pools()

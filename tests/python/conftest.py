import pytest

import harness


@pytest.fixture(scope="session", autouse=True)
def _pools():
    yield
    harness.close_pools()

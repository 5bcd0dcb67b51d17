"""The committed references are what scripts/references.py generates from the source."""

import sys

import pytest

from harness import ROOT, assert_succeeded, run_command

SCRIPT = ROOT / "scripts/references.py"
pytestmark = pytest.mark.skipif(
    not (ROOT / "README.md").exists(), reason="the tests were copied without the repository"
)


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    assert_succeeded(run_command([sys.executable, SCRIPT, folder], timeout=240))
    return folder


@pytest.mark.parametrize("name", ["python.md", "commands.md", "settings.md"])
def test_the_reference_page_is_current(generated, name):
    committed = (ROOT / "docs/reference" / name).read_text(encoding="utf-8")
    assert committed == (generated / name).read_text(encoding="utf-8"), "run: ./dev docs"

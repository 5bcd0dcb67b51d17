"""Runs the programs of the manual's page of recipes, on Roundel and on Gloo."""

import contextlib
import socket

import torch
from markdown_it import MarkdownIt

from harness import ROOT, assert_succeeded, run_script

PAGE = ROOT / "docs/guides/recipes.md"
# One job runs several programs, since importing PyTorch takes longer than they do. With `init`, the
# counters outlive a program's groups.
RUNNER = """
import os, runpy, sys
from pathlib import Path
import roundel.numpy as rd

rd.init()
sys.path.insert(0, top := os.getcwd())
for name, port in {ports}.items():
    os.chdir(Path(top, name))
    os.environ["MASTER_PORT"] = str(port)
    before = rd.stats()["bytes"]
    runpy.run_path(f"../train_{{name}}.py", run_name="__main__")
    Path(f"bytes{{rd.rank()}}").write_text(str(rd.stats()["bytes"] - before))
"""


def run_recipes(names, folder, timeout):
    """Each program runs in `folder`/roundel/NAME, and in `folder`/gloo/NAME."""
    for backend, flags in (("roundel", ["--serve-torch-distributed"]), ("gloo", [])):
        for name in names:
            (folder / backend / name).mkdir(parents=True)
        _save_programs(folder / backend)
        source = RUNNER.format(ports=_free_ports(names))
        options = {"cwd": folder / backend, "env": {"HF_HUB_OFFLINE": "1"}, "timeout": timeout}
        assert_succeeded(run_script(2, source, *flags, **options))


def assert_ran_on_roundel_as_on_gloo(name, folder):
    ours, theirs = folder / "roundel" / name, folder / "gloo" / name
    for rank in (0, 1):
        assert int((ours / f"bytes{rank}").read_text()) > 1000
        assert int((theirs / f"bytes{rank}").read_text()) == 0
    files = [path.name for path in theirs.glob("weights*.pt")]
    assert files
    for file in files:
        # Two addends give the same bits in either order.
        weights = torch.load(ours / file), torch.load(theirs / file)
        torch.testing.assert_close(*weights, rtol=0, atol=0)


def _save_programs(folder):
    for token in MarkdownIt().parse(PAGE.read_text(encoding="utf-8")):
        if token.type == "fence" and token.info == "python":
            name = token.content.splitlines()[0].removeprefix("# ")
            (folder / name).write_text(token.content, encoding="utf-8")


def _free_ports(names):
    with contextlib.ExitStack() as held:
        probes = {n: held.enter_context(socket.create_server(("127.0.0.1", 0))) for n in names}
        return {name: probe.getsockname()[1] for name, probe in probes.items()}

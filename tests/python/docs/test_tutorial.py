"""Follows the tutorial: saves its programs, runs its commands, and checks the output it shows."""

import functools
import itertools
import os
import re
import sysconfig

from markdown_it import MarkdownIt

from harness import ROOT, run_command
from testbed import needs_hosts, run_on_hosts

TUTORIAL = ROOT / "docs/start/tutorial.md"
EXIT_STATUS = {"fault.py": 1}


def code_blocks(language):
    tokens = MarkdownIt().parse(TUTORIAL.read_text(encoding="utf-8"))
    return [token.content for token in tokens if token.type == "fence" and token.info == language]


def commands():
    """Each command, with the lines that it should print."""
    blocks = (block.removeprefix("$ ").splitlines() for block in code_blocks("console"))
    return [(command, lines) for command, *lines in blocks]


def is_printed(line, output):
    """On any line of the output, since ranks print in either order. `...` matches any text."""
    pattern = ".*".join(map(re.escape, line.split("...")))
    return any(re.fullmatch(pattern, printed) for printed in output.splitlines())


def follow(steps, run, folder):
    assert steps
    for program in code_blocks("python"):
        name = program.splitlines()[0].removeprefix("# ")
        (folder / name).write_text(program, encoding="utf-8")
    # What activating the environment does.
    env = {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    for command, lines in steps:
        result = run(["sh", "-c", command], cwd=folder, env=env, timeout=120)
        output = result.stdout + result.stderr
        assert result.returncode == EXIT_STATUS.get(command.split()[-1], 0), f"{command}\n{output}"
        missing = [line for line in lines if not is_printed(line, output)]
        assert not missing, f"{command}\n{output}"


def one_host_steps():
    return list(itertools.takewhile(lambda step: " -H " not in step[0], commands()))


def test_the_steps_on_one_host(tmp_path):
    follow(one_host_steps(), run_command, tmp_path)


@needs_hosts
def test_the_steps_on_two_hosts(tmp_path):
    follow(commands()[len(one_host_steps()) :], functools.partial(run_on_hosts, 2), tmp_path)

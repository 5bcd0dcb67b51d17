"""C++ and C programs, built against the installed CMake package."""

import re
import shutil
from pathlib import Path

import pytest

import roundel
from harness import ROOT, ROUNDEL, assert_succeeded, each_launch, run_command


def build(source, folder):
    prefix = run_command([*ROUNDEL, "info", "--cmake-prefix"]).stdout.strip()
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", *(["-GNinja"] if shutil.which("ninja") else [])]
    assert_succeeded(run_command(["cmake", "-S", source, "-B", folder, *options]))
    assert_succeeded(run_command(["cmake", "--build", folder]))
    return folder / source.name


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    return build(ROOT / "examples/cpp_trainer", tmp_path_factory.mktemp("trainer"))


@pytest.fixture(scope="module")
def c_program(tmp_path_factory):
    return build(Path(__file__).with_name("c_program"), tmp_path_factory.mktemp("c_program"))


def losses(*command):
    result = run_command(command)
    assert_succeeded(result)
    return [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]


def test_threads_learn_what_one_rank_learns(trainer):
    alone = losses(trainer)
    assert alone[-1] < 0.01 < alone[0]
    for ranks in (4, 7):  # The samples do not divide evenly among seven.
        assert losses(trainer, "--threads", ranks) == pytest.approx(alone, abs=1e-4)


@each_launch
def test_processes_learn_what_threads_learn(trainer, launch):
    expected = losses(trainer, "--threads", 3)
    assert losses(*ROUNDEL, "run", "-np", 3, *launch, trainer) == expected


@each_launch
def test_the_c_interface(c_program, launch, tmp_path):
    result = run_command([*ROUNDEL, "run", "-np", 3, *launch, c_program, tmp_path])
    assert_succeeded(result)
    assert f"rank 2 of 3, Roundel {roundel.__version__}" in result.stdout
    assert "ALLREDUCE" in (tmp_path / "timeline.json").read_text()


def test_an_elastic_job_in_c(c_program):
    result = run_command([*ROUNDEL, "run", "-np", 3, "--min-np", 2, c_program.with_name("elastic")])
    assert_succeeded(result)
    assert re.search(r"generation 1: rank 0 of [23] has 7\n", result.stdout)
    assert re.search(r"generation [12]: rank 2 of 3 has (7|8|9|10)\n", result.stdout)
    assert result.stdout.count("counted to 20") == 3

"""`roundel timeline`, on live jobs."""

import itertools
import json
import re
import signal
import subprocess

import pytest

from harness import ROUNDEL, time_limit
from live_jobs import counters_of, endless_job, eventually
from roundel_launcher import cli


def steps_in(path, rank):
    events = json.loads(path.read_text())
    return [event for event in events if (event["name"], event["pid"]) == ("STEP", rank)]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_it_records_and_reports_the_next_steps_again_and_again(
    tmp_path, capsys, monkeypatch, transport
):
    def record(*flags):
        assert cli.main(["timeline", job, "-s", "1", *flags]) == 0
        text = capsys.readouterr().out
        assert "Straggler: rank 1." in text
        assert re.search(r"Step time: \S+ m?s\. The median of \d+ steps", text)

    monkeypatch.chdir(tmp_path)
    with endless_job(3, "1", ROUNDEL_TRANSPORT=transport) as job:
        before = counters_of(job)[0]["steps"]
        eventually(record)
        eventually(lambda: record("-o", "second.json"))
        after = counters_of(job)[0]["steps"]
    first = max(tmp_path.glob(f"timeline-{job}-*.json"))
    assert "Steps" in first.with_suffix(".html").read_text()
    for rank in range(3):
        steps = steps_in(first, rank), steps_in(tmp_path / "second.json", rank)
        numbers = [[step["args"]["step"] for step in each] for each in steps]
        assert before <= numbers[0][0] and numbers[1][-1] <= after + 1
        assert numbers[1][0] > numbers[0][-1] + 1  # No step spans the gap between the recordings.
        assert all(b == a + 1 for each in numbers for a, b in itertools.pairwise(each))
    assert all(step["dur"] > 45e3 for step in steps_in(first, 1))  # It sleeps for 50 ms in each.


def test_it_leaves_the_jobs_own_timeline_alone(tmp_path, capsys):
    def goes_on():
        assert len(re.findall('"STEP"', own.read_text())) > count + 10

    own, other = tmp_path / "own.json", tmp_path / "other.json"
    with endless_job(2, "1", ROUNDEL_TIMELINE=str(own)) as job:
        assert cli.main(["timeline", job, "-o", str(other)]) == 1
        assert "the job is already recording a timeline" in capsys.readouterr().err
        count = len(re.findall('"STEP"', own.read_text()))
        eventually(goes_on)
    assert not other.exists()


def test_a_path_means_the_same_to_the_job_as_to_the_command(tmp_path, capsys):
    with endless_job(2, "1") as job, (tmp_path / "own.json").open("w") as own:
        assert cli.main(["timeline", job, "-o", "/dev/null"]) == 2
        assert "not a regular file" in capsys.readouterr().err
        (tmp_path / "link.json").symlink_to(f"/proc/self/fd/{own.fileno()}")
        cli.main(["timeline", job, "-s", "0.3", "-o", str(tmp_path / "link.json")])
    assert "process_name" in (tmp_path / "own.json").read_text()


def test_a_bad_path_ctrl_c_and_a_killed_command_leave_the_job_ready(tmp_path, capsys):
    def start(name):
        command = [*ROUNDEL, "timeline", job, "-s", "600", "-o", tmp_path / name]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def has_steps(name):
        assert '"STEP"' in (tmp_path / name).read_text()

    def records_again():
        assert cli.main(["timeline", job, "-s", "0.3", "-o", str(tmp_path / "last.json")]) == 0

    with endless_job(2, "1") as job:
        assert cli.main(["timeline", job, "-o", str(tmp_path / "no/folder.json")]) == 1
        assert re.search("cannot create the timeline .*: No such file", capsys.readouterr().err)
        for name, ending in ("stopped.json", signal.SIGINT), ("killed.json", signal.SIGKILL):
            with start(name) as command, time_limit(command, 60):
                assert "recording 600 s" in command.stderr.readline()
                eventually(lambda name=name: has_steps(name))
                command.send_signal(ending)
                assert ("Step time" in command.communicate()[0]) == (ending == signal.SIGINT)
        eventually(records_again)

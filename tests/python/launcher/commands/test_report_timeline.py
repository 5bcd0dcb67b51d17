"""`roundel report` on timelines that are written here, so that every figure is known."""

import json
import random
from html.parser import HTMLParser

import pytest

from roundel_launcher import cli
from roundel_launcher.commands.report import figures, timeline


def span(name, rank, start, end, **args):
    event = {"ph": "X", "name": name, "pid": rank, "tid": 1, "ts": start, "dur": end - start}
    return event | ({"args": args} if args else {})


def write_timeline(path, size, events, version=1):
    header = {"format": "roundel-timeline", "version": version, "job": "j", "size": size}
    events = [{"ph": "M", "name": "roundel", "pid": 0, "args": header}, *events]
    path.write_text("[\n" + "".join(json.dumps(event) + ",\n" for event in events))
    return path


def steps(size, count, is_late, name="allreduce.w"):
    """Steps of 1 ms. A late rank submits at 0.6 ms, and 1 MB moves from 0.8 ms on."""
    for step in range(count):
        begin, end = 1000 * step, 1000 * step + 1000
        for rank in range(size):
            start = begin + 600 * is_late(step, rank)
            yield span(name, rank, start, end, set="2", seq=step)
            yield span("WAIT_FOR_PEERS", rank, start, begin + 600)
            yield span("ALLREDUCE", rank, begin + 800, end, bytes=10**6)
            yield span("BLOCKED", rank, start, end - 50)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "timeline.json"


@pytest.fixture
def report(file, capsys):
    def run(*flags, status=0):
        assert cli.main(["report", str(file), *map(str, flags)]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.texts.append(data)


def test_straggler_overlap_and_bandwidth(file, report):
    write_timeline(file, 3, steps(3, 10, lambda _, rank: rank == 1))
    text = report()
    assert "Straggler: rank 1. Others were ahead of rank 1 for 6 ms, 60% of the time." in text
    assert "Communication hidden: 25%." in text
    assert "Bandwidth: 5 GB/s." in text
    assert {"rank 1", "25%", "5 GB/s"} <= set(Page(file.with_suffix(".html")).texts)


def test_ranks_that_take_turns_are_no_stragglers(file, report):
    write_timeline(file, 2, steps(2, 10, lambda step, rank: step % 2 == rank))
    assert "Straggler: none. The ranks took turns" in report()


def test_a_slow_host_among_1024_ranks_gets_a_short_answer(file, report):
    write_timeline(file, 1024, steps(1024, 1, lambda _, rank: rank // 8 == 5))
    text = report()
    assert "Straggler: ranks 40-47." in text
    assert len(text.splitlines()) < 30
    assert file.with_suffix(".html").stat().st_size < 150_000


@pytest.mark.parametrize("seed", range(5))
def test_times_agree_with_counting_every_microsecond(file, seed):
    chance = random.Random(seed)
    events = [span("allreduce.w", rank, 0, 300, set="2", seq=0) for rank in (0, 1)]
    ticks = {name: set() for name in ("ALLREDUCE", "BLOCKED", "WAIT_FOR_PEERS", "behind")}
    for seq in range(1, 9):
        for name, covered in ticks.items():
            start = chance.randrange(260)
            end = start + chance.randrange(40)
            covered.update(range(start, end))
            if name == "behind":
                events.append(span("allreduce.w", 1, start, 300, set="2", seq=seq))
                events.append(span("allreduce.w", 0, end, 300, set="2", seq=seq))
            else:
                events.append(span(name, 0, start, end, bytes=1))
    chance.shuffle(events)
    measured = figures.measure(timeline.read(write_timeline(file, 2, events))).ranks[0]
    moving, blocked, waiting, behind = ticks.values()
    assert (measured.rank, measured.behind) == (0, pytest.approx(len(behind)))
    assert vars(measured.breakdown) == pytest.approx(
        {
            "computing": 300 - len(moving | blocked),
            "hidden": len(moving - blocked),
            "exposed": len(moving & blocked),
            "waiting": len(blocked & waiting - moving),
            "negotiating": len(blocked - waiting - moving),
        }
    )


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: json.dumps(json.loads(text[:-2] + "]"), indent=2),
        lambda text: json.dumps(json.loads(text[:-2] + "]"), sort_keys=True),
    ],
)
def test_other_layouts_read_alike(file, report, respell):
    write_timeline(file, 2, steps(2, 500, lambda _, rank: rank))  # Larger than one read.
    expected = report()
    assert "500 operations" in expected and "Left out" not in expected
    file.write_text(respell(file.read_text()), encoding="utf-8")
    assert report() == expected


def test_damaged_events_are_counted_and_left_out(file, report):
    odd = [{"ts": "x"}, {"pid": 7}, {"dur": -1}, {"ts": float("nan")}, {"name": []}]
    damaged = [span("BLOCKED", 0, 0, 1) | each for each in odd]
    write_timeline(file, 2, [*damaged, *steps(2, 4, lambda _, rank: rank)])
    file.write_text(file.read_text()[:-20])
    text = report()
    assert "Left out: 6 events" in text
    assert "Straggler: rank 1." in text


def test_figures_end_where_the_timeline_was_full(file, report):
    full = {"ph": "i", "name": "TRUNCATED", "pid": 0, "ts": 5000}
    events = [*steps(2, 3, lambda _, rank: rank)][:-1]  # The last block is lost.
    write_timeline(file, 2, [*events, span("BLOCKED", 1, 1990, 2000), full])
    text = report()
    assert "2 operations in 2 ms" in text
    assert "ROUNDEL_TIMELINE_BYTES" in text


def test_a_launch_on_a_gpu_is_not_a_transfer(file, report):
    events = [span("allreduce.w", 0, 0, 9, set="2", seq=0)]
    write_timeline(file, 1, [*events, span("ALLREDUCE", 0, 1, 2, bytes=10**9, gpu=True)])
    text = report()
    assert "Bandwidth: unknown" in text
    assert "1 transfer on GPUs" in text


def test_names_stay_text(file, report):
    name = '</td><img src=x>"&amp;\x1b[2J\ud800'
    title = {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": name}}
    write_timeline(file, 2, [title, *steps(2, 2, lambda _, rank: rank, name)])
    shown = r'</td><img src=x>"&amp;\x1b[2J\ud800'
    assert report().count(shown) == 2
    page = Page(file.with_suffix(".html"))
    assert shown in page.texts
    assert "svg" in page.tags
    assert not {"img", "script", "link"} & page.tags
    assert not {"src", "href"} & page.attributes


def test_errors_name_their_cause(file, report):
    assert "No such file" in report(status=2)
    file.write_text('[{"ph": "X", "name": "from another tool"}]')
    assert "does not begin as a timeline of Roundel's" in report(status=2)
    write_timeline(file, 2, [], version=2)
    assert "version 2, but this Roundel reads up to version 1" in report(status=2)
    write_timeline(file, 2, [])
    assert "holds no operation" in report(status=2)
    write_timeline(file, 2, [{}] * 2000)
    assert "events are damaged" in report(status=2)
    write_timeline(file, 2, steps(2, 1, lambda *_: 0))
    assert "would replace" in report("-o", file, status=2)
    assert "absent/page.html: No such" in report("-o", file.parent / "absent/page.html", status=2)


def test_steps_show_their_times_and_what_was_not_hidden(file, report):
    marks = [span("STEP", r, 1000 * n, 1000 * n + 1000, step=n + 7) for r in (0, 1) for n in (0, 1)]
    marks += [span("STEP", rank, 2000, 5000, step=9) for rank in (0, 1)]
    marks.append(span("STEP", 0, 5000, 9000, step=10))  # Rank 1 had stopped recording.
    write_timeline(file, 2, [*steps(2, 5, lambda _, rank: rank == 1), *marks])
    # In each millisecond, a rank is blocked for 0.2 ms before the transfer and for 0.15 ms of it.
    # Rank 0 also waits for 0.6 ms.
    text = report()
    assert (
        "Step time: 1 ms. The median of 3 steps. The average step spends 583 us on communication "
        "that is not hidden, and 500 us waiting for peers."
    ) in text
    rows = [line.split() for line in text.splitlines()]
    assert ["9", "3", "ms", "900", "us", "150", "us", "450", "us", "900", "us", "600", "us"] in rows
    assert "step 9. Blocked by a transfer: 450 us" in Page(file.with_suffix(".html")).texts


def test_thousands_of_steps_make_a_small_page(file, report):
    marks = [span("STEP", 0, n, n + 1, step=n) for n in range(3000)]
    write_timeline(file, 1, [*steps(1, 3, lambda *_: False), *marks])
    assert "The median of 3,000 steps" in report()
    assert file.with_suffix(".html").stat().st_size < 150_000

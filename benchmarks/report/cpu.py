"""Measures the CPU figures, and writes them with their plots into docs/guides/performance.md."""

import argparse
import shutil
import sys
import time
from pathlib import Path

from benchmarks.common.jobs import ROOT, JobFailed
from benchmarks.report import machine, page
from benchmarks.report.sections import SECTIONS, Options

PAGE = ROOT / "docs/guides/performance.md"
TRIAL_PAGE = ROOT / "build/bench-trial/performance.md"


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, prog="./dev bench")
    parser.add_argument(
        "--only",
        nargs="+",
        action="extend",
        choices=SECTIONS,
        metavar="SECTION",
        help=f"some of {', '.join(SECTIONS)}; the others keep their figures",
    )
    parser.add_argument("--rounds", type=positive, help="overrides each section's default")
    parser.add_argument(
        "--trial",
        action="store_true",
        help="only check that it runs, and write to a copy of the page in build/bench-trial",
    )
    return parser.parse_args()


def measure(name: str, options: argparse.Namespace, path: Path) -> bool:
    print(f"\n## {name}\n", flush=True)
    start = time.monotonic()
    rounds = options.rounds or (1 if options.trial else None)
    try:
        content = SECTIONS[name](
            Options(rounds, options.trial, path.with_name(f"bench-{name}.svg"))
        )
    except JobFailed as failure:
        print(failure, file=sys.stderr)
        return False
    print(f"{content}\n\nThat took {time.monotonic() - start:.0f} s.", flush=True)
    page.rewrite(path, name, f"{content}\n\n{machine.stamp()}")
    return True


def main() -> None:
    options = parse_options()
    names, path = options.only or list(SECTIONS), PAGE
    if options.trial:
        TRIAL_PAGE.parent.mkdir(parents=True, exist_ok=True)
        path = Path(shutil.copy(PAGE, TRIAL_PAGE))
    for name in names:  # A missing region fails now, and not after minutes of measuring.
        page.find_region(path.read_text(encoding="utf-8"), name)
    page.rewrite(path, "machine", machine.describe())
    if failed := [name for name in names if not measure(name, options, path)]:
        sys.exit(f"These failed, and keep their old figures: {' '.join(failed)}")


if __name__ == "__main__":
    main()

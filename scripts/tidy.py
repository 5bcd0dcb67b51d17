"""Runs clang-tidy on all C and C++ sources: `tidy.py BUILD_FOLDER`.

Parsing headers is most of its time, so sources with the same flags are checked as one.
"""

import collections
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOGETHER = 32
GCC_ONLY = {"-mstringop-strategy=libcall"}
Flags = tuple[str, ...]


def apart(source: Path) -> list[str]:
    """A flag of its own for a program, or for kernels that Highway includes for each target."""
    is_alone = re.search(r"\nint main\(|foreach_target", source.read_text())
    return [f"-DALONE={source.stem}"] if is_alone else []


def sources_by_flags(build: Path) -> dict[Flags, list[Path]]:
    groups = collections.defaultdict(list)
    tracked = subprocess.check_output(["git", "ls-files", "*.cc", "*.c"], cwd=ROOT, text=True)
    unbuilt = {ROOT / name for name in tracked.split()}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        unit = Path(entry["file"])
        is_unity = unit.parent.name == "Unity"
        members = re.findall(r'#include "(.*)"', unit.read_text()) if is_unity else [unit]
        words = [word for word in shlex.split(entry["command"]) if word not in GCC_ONLY]
        for source in sorted(unbuilt.intersection(map(Path, members))):
            groups[(*words[1 : words.index("-o")], *apart(source))].append(source)
            unbuilt.remove(source)
    # These are built against the installed package. Modules with no headers here are left out.
    for source in sorted(unbuilt):
        if source.is_relative_to(ROOT / "examples") or source.suffix == ".c":
            standard = "-std=c11" if source.suffix == ".c" else "-std=c++20"
            groups[(standard, f"-I{ROOT}/include", *apart(source))].append(source)
    return groups


def check(unit: Path, flags: Flags, sources: list[Path]) -> bool:
    if len(sources) == 1:
        unit = sources[0]
    else:
        unit.write_text("".join(f'#include "{source}"\n' for source in sources))
    options = [
        "--quiet",
        f"--config-file={ROOT}/.clang-tidy",
        "--header-filter=.*",
        "--exclude-header-filter=site-packages",
    ]
    done = subprocess.run(
        ["clang-tidy-22", *options, unit, "--", *flags, "-w"], capture_output=True, text=True
    )
    if done.returncode != 0:
        print(done.stdout, done.stderr, flush=True)
    return done.returncode == 0


def main() -> None:
    build = Path(sys.argv[1]).resolve()
    batches = [
        (flags, sources[start : start + TOGETHER])
        for flags, sources in sources_by_flags(build).items()
        for start in range(0, len(sources), TOGETHER)
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        runs = [
            pool.submit(check, build / f"tidy{i}{batch[1][0].suffix}", *batch)
            for i, batch in enumerate(batches)
        ]
    print(f"clang-tidy checked {sum(len(sources) for _, sources in batches)} sources")
    sys.exit(0 if all(run.result() for run in runs) else 1)


if __name__ == "__main__":
    main()

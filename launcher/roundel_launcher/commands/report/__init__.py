"""`roundel report`: explains the flight recorder's dumps, or a timeline."""

import argparse
from pathlib import Path

from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.text import printable


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="a timeline, or the dumps of a job or the folders that hold them",
    )
    parser.add_argument(
        "--job", metavar="ID", help="which job's dumps to explain (default: the latest)"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="where to write a timeline's page (default: beside it, ending in .html)",
    )
    parser.set_defaults(handler=_report)


def _report(options: argparse.Namespace) -> int:
    explain(options.paths, options.job, options.output)
    return 0


def explain(paths: list[Path], job: str | None = None, output: Path | None = None) -> None:
    try:
        timelines = [path for path in paths if _is_timeline(path)]
        if not timelines:
            _explain_dumps(paths, job, output)
        elif len(paths) > 1 or job:
            raise LaunchError(f"{timelines[0]} is a timeline; give it alone, and without --job")
        else:
            _explain_timeline(timelines[0], output or timelines[0].with_suffix(".html"))
    except BrokenPipeError:
        raise
    except OSError as error:
        path = error.filename or output or paths[0]
        raise LaunchError(printable(f"{path}: {error.strerror}")) from None
    except LaunchError as error:
        raise LaunchError(printable(str(error))) from None


def _is_timeline(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(256).lstrip().startswith("[")


# These import lazily, so that the other commands do not pay for loading NumPy.
def _explain_dumps(paths: list[Path], job: str | None, output: Path | None) -> None:
    from roundel_launcher.commands.report import diagnosis, dumps

    collection = dumps.read(paths)
    if output:
        raise LaunchError("--output is for a timeline; dumps are explained in text alone")
    _show(diagnosis.lines(collection, job))


def _explain_timeline(path: Path, output: Path) -> None:
    from roundel_launcher.commands.report import figures, page, summary, timeline

    if output.exists() and output.samefile(path):
        raise LaunchError(f"the page would replace {path}; name another file with --output")
    measured = figures.measure(timeline.read(path))
    _show(summary.lines(measured))
    output.write_text(page.render(measured, path.name), encoding="utf-8")
    _show(["", f"The plots are in {output}"])


def _show(lines: list[str]) -> None:
    print("\n".join(map(printable, lines)))

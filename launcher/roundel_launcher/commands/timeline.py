"""`roundel timeline`: records the next few seconds of a running job, and reports on them."""

import argparse
import contextlib
import os
import select
import time
from pathlib import Path

from roundel_launcher.commands import report
from roundel_launcher.commands.live import client, flags
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.text import log

_TIME_TO_START = 10.0
# The rank that writes the file waits up to 20 s for the others' last events.
_TIME_TO_FINISH = 30.0


def define(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Record a timeline of a job that has a rank on this host, and report on it. Ctrl-C ends "
        "the recording early."
    )
    parser.add_argument("job", nargs="?", help="the job's id, if you have several")
    parser.add_argument(
        "-s", "--seconds", type=flags.seconds, default=5.0, help="how long to record (default: 5)"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="the timeline's file (default: timeline-JOB-TIME.json)",
    )
    parser.set_defaults(handler=_take)


def _take(options: argparse.Namespace) -> int:
    jobs = client.find_jobs(options.job)
    if not jobs:
        raise client.no_such_job(options.job)
    if len(jobs) > 1:
        raise LaunchError(f"you have several jobs on this host; name one of {', '.join(jobs)}")
    ((name, local_ranks),) = jobs.items()
    path = options.output or Path(f"timeline-{name}-{time.strftime('%Y%m%d-%H%M%S')}.json")
    if os.path.exists(path) and not os.path.isfile(path):
        raise LaunchError(f"cannot record in {path}: it is not a regular file")
    # A rank opens the file, and a link such as /dev/stdout would lead it to the job's own output.
    path = Path(os.path.realpath(path))
    if path.suffix == ".html":
        raise LaunchError(f"the report's page would replace {path}; name a .json file instead")
    with client.connect(name, local_ranks, b"record", _TIME_TO_START) as (job, connection):
        if job is None:
            raise client.no_such_job(options.job)
        if connection is None:
            raise LaunchError(f"no rank of job {name} on this host answers", status=1)
        _record(connection, path, options.seconds)
    report.explain([path])
    return 0


def _record(connection: client.Connection, path: Path, seconds: float) -> None:
    connection.send(os.fsencode(path.absolute()))
    reply = connection.receive(_TIME_TO_START)
    if reply is None or "error" in reply:
        raise LaunchError(reply["error"] if reply else "the job did not start to record", status=1)
    log(f"recording {seconds:g} s in {path}")
    with contextlib.suppress(KeyboardInterrupt):
        select.select([connection], [], [], seconds)  # It is readable only if the rank has exited.
    connection.send(b"stop")
    if connection.receive(_TIME_TO_FINISH) is None:
        log("the timeline ends early, because the rank that wrote it has left the job or is frozen")

"""`roundel status`: shows what each rank of a running job is doing."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor

from roundel_launcher.commands.status import client, display
from roundel_launcher.common.errors import LaunchError

_MAX_TIMEOUT = 3600


def _seconds(text: str) -> float:
    seconds = float(text)
    if not 0 < seconds <= _MAX_TIMEOUT:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most {_MAX_TIMEOUT}")
    return seconds


def define(parser: argparse.ArgumentParser) -> None:
    parser.description = "Show what each rank is doing, in your jobs that have a rank on this host."
    parser.add_argument("job", nargs="?", help="only the job with this id (default: all)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--dump", action="store_true", help="also have every rank dump its flight recorder"
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=2.0,
        metavar="SECONDS",
        help="how long to wait for a rank's answer (default: 2)",
    )
    parser.set_defaults(handler=_show)


def _show(options: argparse.Namespace) -> int:
    found = client.find_jobs()
    # A job's later runtimes, such as an elastic job's generations, have a suffix after a dash.
    wanted = options.job and options.job.strip().lower()
    names = [name for name in found if wanted in (None, name, name.partition("-")[0])]
    with ThreadPoolExecutor() as pool:
        asked = pool.map(lambda n: client.query(n, found[n], options.dump, options.timeout), names)
        jobs = [job for job in asked if job]
    if options.json:
        print(json.dumps({"format": "roundel-status", "version": client.VERSION, "jobs": jobs}))
    elif jobs:
        print("\n\n".join(map(display.describe_job, jobs)))
    if not jobs:
        which = "no job" if options.job is None else f"no job named {options.job!r}"
        others = f" (found: {', '.join(found)})" if found and not names else ""
        raise LaunchError(
            f"you have {which} on this host{others}; run this as the job's user, on a host and in "
            "a container that has one of its ranks"
        )
    ranks = [rank for job in jobs for rank in job["ranks"]]
    return 0 if all(rank["answered"] and "dump_error" not in rank for rank in ranks) else 1

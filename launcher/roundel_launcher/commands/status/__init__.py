"""`roundel status`: shows what each rank of a running job is doing."""

import argparse
import json

from roundel_launcher.commands.live import client, flags
from roundel_launcher.commands.status import display


def define(parser: argparse.ArgumentParser) -> None:
    parser.description = "Show what each rank is doing, in your jobs that have a rank on this host."
    flags.add_job(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--dump", action="store_true", help="also have every rank dump its flight recorder"
    )
    parser.add_argument(
        "--timeout",
        type=flags.seconds,
        default=2.0,
        metavar="SECONDS",
        help="how long to wait for a rank's answer (default: 2)",
    )
    parser.set_defaults(handler=_show)


def _show(options: argparse.Namespace) -> int:
    request = b"dump" if options.dump else b"status"
    jobs = client.query_all(client.find_jobs(options.job), request, options.timeout)
    if options.json:
        print(json.dumps({"format": "roundel-status", "version": client.VERSION, "jobs": jobs}))
    elif jobs:
        print("\n\n".join(map(display.describe_job, jobs)))
    if not jobs:
        raise client.no_such_job(options.job)
    ranks = [rank for job in jobs for rank in job["ranks"]]
    return 0 if all(rank["answered"] and "dump_error" not in rank for rank in ranks) else 1

"""`roundel metrics`: serves the counters of running jobs to Prometheus."""

import argparse
import contextlib
import threading

import psutil

from roundel_launcher.commands.live import flags
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.text import log

DEFAULT_PORT = 9717


def _port(text: str) -> int:
    if not 0 <= int(text) <= 65535:
        raise argparse.ArgumentTypeError("must be from 0 to 65535")
    return int(text)


def _process(text: str) -> psutil.Process:
    try:
        return psutil.Process(int(text))
    except (ValueError, OverflowError, psutil.Error):
        raise argparse.ArgumentTypeError(f"there is no process {text}") from None


def define(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Serve Prometheus metrics for all ranks of your jobs that have a rank on this host, also "
        "of those that start later."
    )
    flags.add_job(parser)
    parser.add_argument(
        "--port",
        type=_port,
        default=DEFAULT_PORT,
        help=f"the port, or 0 for any free one (default: {DEFAULT_PORT})",
    )
    parser.add_argument(
        "--address",
        default="127.0.0.1",
        help="the address to listen on (default: 127.0.0.1, which only this host can reach)",
    )
    parser.add_argument("--pid", type=_process, help="exit when this process has exited")
    parser.set_defaults(handler=_serve)


def _serve(options: argparse.Namespace) -> int:
    # The other commands need not pay for these imports.
    from prometheus_client import CollectorRegistry, start_http_server

    from roundel_launcher.commands.metrics.collector import JobCollector

    registry = CollectorRegistry()
    registry.register(JobCollector(options.job))
    address = options.address.strip().strip("[]")
    try:
        server, _ = start_http_server(options.port, address, registry)
    except (OSError, UnicodeError) as error:
        raise LaunchError(
            f"cannot serve metrics at port {options.port} of {address!r}: {error}"
        ) from None
    host = f"[{address}]" if ":" in address else address
    log(f"serving metrics at http://{host}:{server.server_port}/metrics")
    with contextlib.suppress(KeyboardInterrupt):
        options.pid.wait() if options.pid else threading.Event().wait()
    return 0

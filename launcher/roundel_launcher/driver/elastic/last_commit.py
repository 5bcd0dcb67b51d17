"""Tracks where a failed job has written its last commit, to tell the user how to resume."""

import os
import shlex

from roundel_launcher.agent.messages import CommitReport


class LastCommit:
    def __init__(self) -> None:
        self._newest: tuple[str, CommitReport] | None = None
        self._problem = ""
        self._lost_hosts: dict[str, None] = {}

    def note_report(self, host: str, report: CommitReport) -> None:
        if not report.path:
            self._problem = f"the last commit could not be written on {host}: {report.problem}"
        elif self._newest is None or report.commits >= self._newest[1].commits:
            self._newest = host, report

    def note_lost_host(self, host: str) -> None:
        self._lost_hosts[host] = None

    def note_progress(self, commits: int) -> None:
        """A generation has gone on from that commit, and has removed the older files."""
        self._problem = ""
        self._lost_hosts.clear()
        if self._newest and self._newest[1].commits < commits:
            self._newest = None

    def lines(self) -> list[str]:
        if self._newest:
            host, report = self._newest
            return [
                f"the last commit, number {report.commits}, was written on {host}; to "
                f"go on from it, launch the job with --resume {shlex.quote(report.path)}"
            ]
        if self._problem:
            return [self._problem]
        if not self._lost_hosts:
            return []
        folder = os.environ.get("ROUNDEL_COMMIT_DIR", "")
        # Called from Python, the launcher runs in /, and does not know where the workers do.
        if os.getcwd() == "/" and not os.path.isabs(folder):
            where = f"{shlex.quote(folder or '.')} (relative to the workers' directory)"
        else:
            where = shlex.quote(os.path.abspath(folder))
        return [
            f"workers that still run on {', '.join(self._lost_hosts)} write their last commit "
            f"there; to go on from it, launch the job with --resume {where}"
        ]

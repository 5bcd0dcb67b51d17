"""What the launcher knows of the file in which a job that has failed leaves its last commit."""

import os
import shlex

from roundel_launcher.common.channel import Message


class LastCommit:
    def __init__(self) -> None:
        self._newest: Message | None = None
        self._problem: Message | None = None
        self._lost_hosts: dict[str, None] = {}

    def note_report(self, report: Message) -> None:
        if "problem" in report:
            self._problem = report
        elif self._newest is None or report["commits"] >= self._newest["commits"]:
            self._newest = report

    def note_lost_host(self, host: str) -> None:
        self._lost_hosts[host] = None

    def note_progress(self, commits: int) -> None:
        """A generation has gone on from that commit, and has removed the older files."""
        self._problem = None
        self._lost_hosts.clear()
        if self._newest is not None and self._newest["commits"] < commits:
            self._newest = None

    def lines(self) -> list[str]:
        if report := self._newest:
            return [
                f"the last commit, number {report['commits']}, was written on {report['host']}; to "
                f"go on from it, launch the job with --resume {shlex.quote(report['path'])}"
            ]
        if report := self._problem:
            return [
                f"the last commit could not be written on {report['host']}: {report['problem']}"
            ]
        if not self._lost_hosts:
            return []
        folder = os.path.abspath(os.environ.get("ROUNDEL_COMMIT_DIR", ""))
        return [
            f"workers that still run on {', '.join(self._lost_hosts)} write their last commit "
            f"there; to go on from it, launch the job with --resume {shlex.quote(folder)}"
        ]

"""The ranks that run on this host, and which of their processes a signal is for."""

import signal
from collections.abc import Iterable
from dataclasses import dataclass

from roundel_launcher import processes


@dataclass
class Rank:
    number: int
    # The process that runs the user's command.
    pid: int
    # Its descendants share a session or a process group with this one.
    leader: int
    # Under MPI, the shell around the command, which is the leader, and that shell's watcher.
    escort: tuple[int, ...] = ()
    # The process that uses Roundel, if one has said so. A script may have started it.
    speaker: int | None = None
    exit_code: int | None = None
    # Whether it went down with a job that MPI or a scheduler ended.
    is_swept: bool = False
    has_ended: bool = False
    is_stopped: bool = False

    def live_speaker(self) -> processes.Process | None:
        if self.speaker and self.leader in processes.lineage(self.speaker):
            return processes.look_up(self.speaker)
        return None


def signal_everything(ranks: Iterable[Rank], number: int) -> None:
    """Signal the ranks and all that they started. Escorts stay, to tell what becomes of them."""
    escorts = {rank.leader: rank.escort for rank in ranks}
    spared = {pid for escort in escorts.values() for pid in escort}
    processes.send(number, processes.led_by(escorts) - spared)


def signal_speakers(ranks: Iterable[Rank], number: int) -> None:
    """Spare a rank's data loaders and the script around it, which it needs to finish its step."""
    silent = []
    for rank in ranks:
        if speaker := rank.live_speaker():
            processes.send(number, [speaker.pid])
        else:
            silent.append(rank)
    signal_everything(silent, number)


def release(rank: Rank) -> None:
    """Let the shell around a rank exit, from which MPI's launcher learns of the rank's end."""
    if processes.look_up(rank.leader):
        processes.send(signal.SIGVTALRM, [rank.leader])

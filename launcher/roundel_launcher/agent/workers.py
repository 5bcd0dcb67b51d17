"""The ranks that run on this host, and which of their processes a signal is for."""

from collections.abc import Iterable
from dataclasses import dataclass

from roundel_launcher.agent import processes


@dataclass
class Rank:
    number: int
    # The process that runs the user's command.
    pid: int
    # Its parent, which inherits its orphans.
    keeper: int
    # The process that uses Roundel, if one has said so. A script may have started it.
    speaker: int | None = None
    exit_code: int | None = None
    # Whether it went down with a job that MPI or a scheduler ended.
    is_swept: bool = False
    has_ended: bool = False
    is_stopped: bool = False

    def live_speaker(self) -> processes.Process | None:
        if self.speaker and self.keeper in processes.lineage(self.speaker):
            return processes.look_up(self.speaker)
        return None


def signal_everything(ranks: Iterable[Rank], number: int) -> None:
    """Signal the ranks and all that they started."""
    # Rank 0 goes first, as the one most likely to save, before a peer's exit gives it an error.
    in_order = sorted(ranks, key=lambda rank: rank.number)
    family = processes.descendants([rank.keeper for rank in in_order])
    processes.send(number, [process.pid for process in family])


def signal_speakers(ranks: Iterable[Rank], number: int) -> None:
    """Spare a rank's data loaders and the script around it, which it needs to finish its step."""
    silent = []
    for rank in ranks:
        if speaker := rank.live_speaker():
            processes.send(number, [speaker.pid])
        else:
            silent.append(rank)
    signal_everything(silent, number)

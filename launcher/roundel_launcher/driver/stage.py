"""Where a job runs, as its conductor sees it: hosts that take orders and tell of events."""

import abc
import threading
from typing import Any

from roundel_launcher.common.channel import Message
from roundel_launcher.common.text import printable
from roundel_launcher.driver.output import Printer, Sink


class Stage(abc.ABC):
    """Besides its supervisor's events, a host tells of "signal", and at last "done" or "gone"."""

    def __init__(self, printer: Printer) -> None:
        self.printer = printer
        # Each host's ranks.
        self.places: dict[str, list[int]] = {}
        # The hosts that have been started, and are neither done nor gone.
        self.running: set[str] = set()
        # Set once MPI's launcher could only complain of what the summary explains.
        self.is_mpi_muted = False

    @abc.abstractmethod
    def start(self) -> None: ...

    @abc.abstractmethod
    def order(self, kind: str, **fields: Any) -> None:
        """Give an order to every running host. It never blocks."""

    @abc.abstractmethod
    def post(self, kind: str, **fields: Any) -> None:
        """Add an event of the launcher's own. Safe in a signal handler, and on any thread."""

    @abc.abstractmethod
    def next_event(self, patience: float) -> Message | None:
        """Wait a tick for one. A host that is silent for `patience` seconds is gone."""

    def open_sink(self, rank: int | None, stream: str) -> Sink:
        """What belongs to no rank is mpirun's."""
        show = self.printer.open(rank, stream)
        if rank is not None:
            return show
        return lambda data: None if self.is_mpi_muted and data else show(data)

    def say(self, text: str, patience: float | None) -> None:
        """Write to standard error, whose reader may be slow."""
        show = self.printer.open(None, "stderr")
        data = "\n".join(map(printable, text.split("\n"))).encode()
        writer = threading.Thread(target=show, args=[data], daemon=True)
        writer.start()
        writer.join(patience)

"""The stage of a job that has no other host: a supervisor in the launcher's own process."""

import contextlib
import queue
import socket
import threading
from typing import Any

from roundel_launcher.agent.supervisor import Supervisor
from roundel_launcher.common.channel import Message
from roundel_launcher.common.clock import TICK
from roundel_launcher.common.errors import Share
from roundel_launcher.driver.driver import Conductor
from roundel_launcher.driver.output import Printer
from roundel_launcher.driver.stage import Stage


def launch(share: Share, printer: Printer) -> int:
    """Run the job to its end, and return its exit status."""
    return Conductor(_ThisHost(share, printer)).run()


class _ThisHost(Stage):
    def __init__(self, share: Share, printer: Printer) -> None:
        super().__init__(printer)
        self._name = socket.gethostname()
        self.places[self._name] = share.ranks
        self._events: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._supervisor = Supervisor(share, self.open_sink, self._tell)

    def start(self) -> None:
        self.running.add(self._name)
        threading.Thread(target=self._supervise, daemon=True).start()

    def order(self, kind: str, **fields: Any) -> None:
        self._supervisor.obey({"kind": kind, **fields})

    def post(self, kind: str, **fields: Any) -> None:
        self._events.put({"kind": kind, **fields})

    def next_event(self, patience: float) -> Message | None:
        with contextlib.suppress(queue.Empty):
            if (event := self._events.get(timeout=TICK))["kind"] in ("done", "gone"):
                self.running.clear()
            return event
        return None

    def _tell(self, kind: str, **fields: Any) -> None:
        self.post(kind, host=self._name, **fields)

    def _supervise(self) -> None:
        try:
            self._supervisor.run()
        except Exception as error:
            self._tell("gone", text=f"the launcher failed: {error!r}", status=1)
        else:
            self._tell("done")

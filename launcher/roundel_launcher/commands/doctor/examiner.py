"""Acts for the doctor on one host, as the agent does for the launcher."""

import dataclasses
import math
import os
import signal

from roundel import __version__
from roundel_launcher.agent import facts
from roundel_launcher.agent.probe import Call, Responder, make_calls
from roundel_launcher.common import environment
from roundel_launcher.common.channel import GREETING, Channel, Message
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.interfaces import own_addresses


class Examiner:
    _responder: Responder

    def __init__(self) -> None:
        self._channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
        os.dup2(2, 1)

    def serve(self) -> None:
        self._channel.write(b"\n" + GREETING + __version__.encode() + b"\n")
        handlers = {
            "examine": self._examine,
            "listen": self._listen,
            "pad": self._pad,
            "call": self._call,
        }
        while request := self._channel.receive():
            # Stuck in a driver, it would not notice that the doctor has left. This kills it.
            signal.alarm(2 * math.ceil(request["timeout"]))
            self._channel.send("answer", **handlers[request["kind"]](request))
            signal.alarm(0)

    def _examine(self, request: Message) -> Message:
        environment.adopt(request["environment"])
        found = facts.gather(lambda step: self._channel.send("step", step=step))
        return {"facts": dataclasses.asdict(found)}

    def _listen(self, request: Message) -> Message:
        try:
            self._responder = Responder(range(*request["ports"]))
        except LaunchError as error:
            return {"problem": str(error)}
        if request["has_callers"]:
            self._responder.open_to_other_hosts()
        addresses = [dataclasses.astuple(address) for address in own_addresses()]
        return {"addresses": addresses, "port": self._responder.port, "word": self._responder.word}

    def _pad(self, request: Message) -> Message:
        self._responder.padding = request["padding"]
        return {}

    def _call(self, request: Message) -> Message:
        calls = [Call(*call) for call in request["calls"]]
        return {"problems": make_calls(calls, request["grace"], request["patience"])}


if __name__ == "__main__":
    Examiner().serve()

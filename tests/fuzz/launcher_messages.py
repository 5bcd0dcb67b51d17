"""Fuzzes what the launcher decodes from its agents, from the ranks' output and from its probes.

    python tests/fuzz/launcher_messages.py -seed=1 -max_total_time=3

An input's first byte chooses the target. The flags are libFuzzer's.
"""

import base64
import contextlib
import inspect
import io
import os
import socket
import sys
import threading
from pathlib import Path
from typing import Any

import atheris

from roundel import __version__
from roundel_launcher.agent import commit_server, mpirun, probe, server, stream
from roundel_launcher.agent.messages import Disconnected, Message, Output
from roundel_launcher.api import caller, messages
from roundel_launcher.backends import shell, ssh
from roundel_launcher.common import dumps, environment, lines

NODES = [mpirun.Node("10.0.0.1", 1), mpirun.Node("10.0.0.2", 1)]


def messages_of_a_stream(data: bytes) -> None:
    incoming = stream.MessageStream(io.BytesIO(data), io.BytesIO())
    while message := incoming.receive():
        assert isinstance(message, Message)
        if isinstance(message, Output):
            stream.MessageStream(io.BytesIO(), encoded := io.BytesIO()).send(message)
            encoded.seek(0)
            assert stream.MessageStream(encoded, io.BytesIO()).receive() == message


class EndedProcess:
    def wait(self, timeout: float) -> int:
        return 0


def stream_of_an_agent(data: bytes) -> None:
    """The launcher always hears of the end, or it would wait for that host for ever."""
    events: list[Message] = []
    channel: Any = object.__new__(ssh.SshChannel)
    channel._incoming, channel._stderr = io.BytesIO(data), io.BytesIO()
    channel._stream = stream.MessageStream(channel._incoming, io.BytesIO())
    channel._login_output, channel._stderr_text = "", lambda: ""
    channel._process, channel._may_send = EndedProcess(), threading.Event()
    channel.serve(events.append)
    assert isinstance(events[-1], Disconnected)


def lines_of_a_function(data: bytes) -> None:
    parser = caller.OutputParser(None)
    parser.mark = "MARK"
    with contextlib.redirect_stdout(io.StringIO()):
        for line in data.split(b"\n"):
            parser.take("stdout", line)


def outcome_of_a_function(data: bytes) -> None:
    """Past the base 64, which a fuzzer hardly gets through. Then as an outcome's own content."""
    inbox = messages.Inbox()
    inbox.add(0, base64.b64encode(data))
    inbox.add(0, b"")
    outcome = messages.Outcome(data * 50, data.decode(errors="surrogateescape"))
    for line in messages.lines_of(outcome, b""):
        inbox.add(1, line)
    assert inbox.outcomes[1] == outcome


def answer_to_a_probe(data: bytes) -> None:
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            theirs.sendall(data)
        assert (probe._problem(ours.fileno(), "word") == "") == data.startswith(b"word")


def command_of_a_daemon(data: bytes) -> None:
    for mpi in (mpirun.OpenMpi("mpirun"), mpirun.Hydra("mpirun")):
        daemon = mpi.daemon(NODES, data.decode(errors="surrogateescape"))
        assert daemon is None or 0 <= daemon.node < len(NODES)


def output_of_a_rank(data: bytes) -> None:
    shown = lines.TerminalLines(keeps_states=True)
    whole = b"".join([*shown.add(data[:7]), *shown.add(data[7:]), shown.unfinished])
    assert whole.translate(None, b"\r") == data.translate(None, b"\r\n")


def names_of_variables_and_dumps(data: bytes) -> None:
    assert not any("=" in name for name in environment.parse(data))
    if dumps.NAME.fullmatch(name := data.decode(errors="replace")):
        assert Path("folder", name).parent == Path("folder")


def packet_of_a_rank(data: bytes) -> None:
    if packet := server.decode_packet(1, data):
        assert packet.numbers and (packet.kind == "lost") == (packet.failure is not None)


def report_of_a_written_commit(data: bytes) -> None:
    with contextlib.suppress(ValueError):
        commit_server._parse(data)


OUTPUT = b'{"type": "Output", "worker": 0, "stream": "stdout", "data": 2}\nhi'
TARGETS = {
    messages_of_a_stream: OUTPUT + b'{"type": "Heartbeat"}\n',
    stream_of_an_agent: b"Welcome\n" + stream.GREETING + __version__.encode() + b"\n" + OUTPUT,
    lines_of_a_function: b"[0]<stdout>:textMARKWzBd\n[0]<stdout>:MARK\nroundel: words",
    outcome_of_a_function: b'[2, "error", "traceback", false, 0]\nhi',
    packet_of_a_rank: b"lost 0 1 4711 died\nrank 1 died",
    report_of_a_written_commit: b'{"path": "a.zip", "commits": 3}',
    answer_to_a_probe: b"word",
    command_of_a_daemon: b"roundel-host1 orted -mca ess env",
    output_of_a_rank: b"\r10%\r20%\r\ndone\n",
    names_of_variables_and_dumps: b"0123abcd.rank-1.json",
}


def try_input(data: bytes) -> None:
    if data:
        list(TARGETS)[data[0] % len(TARGETS)](data[1:])


def instrument(namespace: Any, module: str) -> None:
    """The import hook of atheris misses the modules of an editable installation."""
    for member in vars(namespace).values():
        if inspect.isfunction(member) and member.__module__ == module:
            atheris.instrument_func(member)
        elif inspect.isclass(member) and member.__module__ == module:
            instrument(member, module)


if __name__ == "__main__":
    for decoder in (
        stream,
        environment,
        lines,
        mpirun,
        probe,
        server,
        shell,
        commit_server,
        caller,
        messages,
    ):
        instrument(decoder, decoder.__name__)
    # libFuzzer ends the process without Python's clean-up, so the examples are files without names.
    examples = [os.memfd_create("example") for _ in TARGETS]
    for at, example in enumerate(TARGETS.values()):
        os.write(examples[at], bytes([at]) + example)
    paths = ",".join(f"/proc/self/fd/{descriptor}" for descriptor in examples)
    atheris.Setup([*sys.argv, f"-seed_inputs={paths}"], try_input)
    atheris.Fuzz()

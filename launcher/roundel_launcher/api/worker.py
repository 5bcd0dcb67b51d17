"""What each rank runs."""

import contextlib
import os
import pickle
import sys
import traceback

import cloudpickle

import roundel.numpy as rd
from roundel import RoundelInternalError
from roundel_launcher.api.messages import Call, Outcome, lines_of

# With these, the short session that broadcasts the call writes no log and no timeline.
QUIET_SETTINGS = {"ROUNDEL_LOG_LEVEL": "error", "ROUNDEL_TIMELINE": "", "HOROVOD_TIMELINE": ""}


def main(mark: str, directory: str) -> None:
    output = os.dup(1)  # The function may redirect its own.
    with contextlib.suppress(OSError):
        os.chdir(directory if os.path.isdir(directory) else os.path.expanduser("~"))
        os.environ["PWD"] = os.getcwd()
    del sys.argv[1:]
    process = os.getpid()
    try:
        call = _fetch_call()
        result = call.function(*call.args, **call.kwargs)
        outcome = Outcome(cloudpickle.dumps(result), rank=int(os.environ.get("HOROVOD_RANK", 0)))
    except BaseException as error:
        if os.getpid() != process:
            raise  # A child that the function forked is on its way out.
        _send(_failure(error), mark, output)
        if isinstance(error, SystemExit):
            raise SystemExit(error.code or 1) from None
        raise
    _send(outcome, mark, output)


def _fetch_call() -> Call:
    data = sys.stdin.buffer.read()
    search_path, pickled = pickle.loads(
        data if "ROUNDEL_ELASTIC" in os.environ else _broadcast(data)
    )
    sys.path[:1] = [folder for folder in search_path if folder not in sys.path[1:]]
    call: Call = pickle.loads(pickled)
    return call


def _broadcast(data: bytes) -> bytes:
    """Only rank 0 has a standard input, so it broadcasts the call in a session of its own."""
    settings = {name: os.environ.get(name) for name in QUIET_SETTINGS}
    os.environ.update(QUIET_SETTINGS)
    try:
        rd.init()
        shared: bytes = rd.broadcast_object(data)
        rd.shutdown()
    finally:
        for name, value in settings.items():
            del os.environ[name]
            os.environ.update({} if value is None else {name: value})
    return shared


def _failure(error: BaseException) -> Outcome:
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = pickle.dumps(None)
    summary = "".join(traceback.format_exception_only(error)).strip()
    return Outcome(
        pickled, summary, traceback.format_exc(), isinstance(error, RoundelInternalError)
    )


def _send(outcome: Outcome, mark: str, output: int) -> None:
    for line in lines_of(outcome, mark.encode()):
        os.write(output, line)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""What each rank runs."""

import contextlib
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

import cloudpickle

import roundel.numpy as rd
from roundel import RoundelInternalError
from roundel_launcher.api.messages import Call, Outcome, lines_of

# With these, the short session that broadcasts the call has no log, timeline or metrics endpoint.
QUIET_SETTINGS = {
    "ROUNDEL_LOG_LEVEL": "error",
    "ROUNDEL_TIMELINE": "",
    "HOROVOD_TIMELINE": "",
    "ROUNDEL_METRICS_PORT": "0",
}


class Reporter:
    """Sends outcomes to the caller, in marked lines of standard output."""

    def __init__(self, mark: str) -> None:
        self._mark = mark.encode()
        self._output = os.dup(1)  # The function may redirect its own.
        self._lock = threading.Lock()

    def send(self, outcome: Outcome) -> None:
        with self._lock:
            for line in lines_of(outcome, self._mark):
                os.write(self._output, line)

    def send_result(self, pickled: bytes) -> None:
        self.send(Outcome(pickled, rank=int(os.environ.get("HOROVOD_RANK", 0))))

    @contextlib.contextmanager
    def sending_errors(self) -> Iterator[None]:
        process = os.getpid()
        try:
            yield
        except BaseException as error:
            if os.getpid() != process:
                raise  # A child that the function forked is on its way out.
            self.send(_failure(error))
            if isinstance(error, SystemExit):
                raise SystemExit(error.code or 1) from None
            raise


def main(mark: str, directory: str = ".") -> None:
    reporter = Reporter(mark)
    with contextlib.suppress(OSError):
        os.chdir(directory if os.path.isdir(directory) else os.path.expanduser("~"))
        os.environ["PWD"] = os.getcwd()
    del sys.argv[1:]
    with reporter.sending_errors():
        call = _fetch_call()
        result = call.function(*call.args, **call.kwargs)
        reporter.send_result(pickle_result(result, cloudpickle.dumps))


def pickle_result(result: object, dumps: Callable[[object], bytes]) -> bytes:
    """Pickle's own error would read as if the function had raised it."""
    try:
        return dumps(result)
    except Exception as error:
        raise TypeError(f"cannot pickle the function's result: {error}") from error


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
    # The first frame is only the `yield` of `sending_errors`.
    frames = error.__traceback__ and error.__traceback__.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames))
    return Outcome(pickled, summary, trace, isinstance(error, RoundelInternalError))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""One rank of the harness's pool: runs the functions that it is sent."""

import os
import pickle
import sys
import traceback
from multiprocessing.connection import Client
from unittest import mock

import roundel.numpy as rd

END_OF_OUTPUT = "(the end of a call)"


def serve(connection):
    rank = int(os.environ.get("ROUNDEL_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    connection.send(rank)
    while True:
        try:
            sys.path[:], settings, function = connection.recv()
        except EOFError:
            return
        problem = None
        with mock.patch.dict(os.environ, {k: v.format(rank=rank) for k, v in settings.items()}):
            try:
                body = pickle.loads(function)
                # Otherwise a test would inherit the previous test's generator.
                if "torch" in sys.modules:
                    sys.modules["torch"].manual_seed(rank)
                rd.init()
                body()
            except BaseException:
                problem = traceback.format_exc()
            rd.shutdown()
        for stream in sys.stdout, sys.stderr:
            print(END_OF_OUTPUT, file=stream, flush=True)
        connection.send(problem)


if __name__ == "__main__":
    serve(Client(sys.argv[1]))

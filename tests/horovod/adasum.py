"""Adasum, on four ranks, since Horovod needs a power of two."""

import horovod.torch as hvd
from outcomes import numbers


def case_adasum():
    yield "allreduce", hvd.allreduce(numbers(16), name="one", op=hvd.Adasum)
    yield "scaled", hvd.allreduce(numbers(16), None, "two", op=hvd.Adasum, postscale_factor=3.0)
    yield "grouped", hvd.grouped_allreduce([numbers(16), numbers(9)], name="three", op=hvd.Adasum)

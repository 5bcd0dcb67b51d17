"""The program of the doctor's trial job. Its arguments are the first rank of each host."""

import json
import signal
import socket
import sys
import time
from collections.abc import Sequence

import numpy as np

import roundel.numpy as rd
from roundel._in_place import allreduce_, broadcast_
from roundel_launcher.commands.doctor import links
from roundel_launcher.commands.doctor.links import Link
from roundel_launcher.commands.doctor.trial import MARK

# One for each algorithm's range, and odd, so that slices are uneven.
CHECKED_LENGTHS = (1, 1021, 131071)
PINGS = 30
MIN_BYTES, MAX_BYTES = 128 << 10, 32 << 20
TRANSFER_SECONDS = 0.04
MAX_RETIMED = 16


def main(leaders: list[int]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Spare the user a traceback from each rank.
    try:
        rd.init()
        _report(step="in the allreduce")
        _check_sums()
        if len(leaders) > 1:
            _report(step="timing the links", is_checked=True)
            _report(links=_time_links(leaders))
        _report(step="ending", is_checked=True)
    except (ValueError, rd.RoundelInternalError) as error:
        print(MARK + json.dumps({"failure": str(error)}), flush=True)
        sys.exit(1)


def _report(**fields: object) -> None:
    if rd.rank() == 0:
        print(MARK + json.dumps(fields), flush=True)


def _check_sums() -> None:
    """The sums are whole numbers below 2**24, and so exact in any order."""
    size = rd.size()
    for length in CHECKED_LENGTHS:
        pattern = np.arange(length, dtype=np.float32) % 4093
        total = allreduce_(pattern + rd.rank(), op=rd.Sum)
        own = np.count_nonzero(total != pattern * size + size * (size - 1) // 2)
        # All ranks fail alike, so that none reports only the loss of another.
        for rank, (host, wrong) in enumerate(rd.allgather_object((socket.gethostname(), own))):
            if wrong:
                raise ValueError(
                    f"rank {rank} ({host}) got {wrong} of {length} sums wrong; test the hosts' "
                    "memory and NICs, and try another --transport"
                )


def _time_links(leaders: Sequence[int]) -> list[Link]:
    timed = [link for pairs in links.rounds(len(leaders)) for link in _time_round(pairs, leaders)]
    best = {link[:2]: link for link in timed}
    # Pairs of one round may have shared a switch or a core, so a slow one gets a round of its own.
    for pair in sorted(
        {*_some_pairs(links.low_bandwidth(timed)), *_some_pairs(links.high_latency(timed))}
    ):
        for again in _time_round([pair], leaders):
            first = best[again[:2]]
            best[again[:2]] = again._replace(
                seconds=min(first.seconds, again.seconds),
                bits_per_second=max(first.bits_per_second, again.bits_per_second),
            )
    return sorted(best.values())


def _some_pairs(slow: Sequence[Link]) -> list[tuple[int, int]]:
    return sorted({(min(link[:2]), max(link[:2])) for link in slow})[:MAX_RETIMED]


def _time_round(pairs: Sequence[tuple[int, int]], leaders: Sequence[int]) -> list[Link]:
    """Every rank gets all results."""
    _report(step="timing the links")
    added = [rd.add_process_set([leaders[a], leaders[b]]) for a, b in pairs if rd.size() > 2]
    own = []
    for (a, b), group in zip(pairs, added or [rd.global_process_set], strict=True):
        if rd.rank() in (leaders[a], leaders[b]):
            seconds = _latency(group)
            both = [Link(x, y, seconds, _bandwidth(leaders[x], group)) for x, y in ((a, b), (b, a))]
            own = [link for link in both if leaders[link.sender] == rd.rank()]
    results = [link for some in rd.allgather_object(own) for link in some]
    for group in added:
        rd.remove_process_set(group)
    return results


def _latency(group: rd.ProcessSet) -> float:
    """The best mean of two calls in a row: a rank that arrives late finds one already done."""
    stamps = []
    for _ in range(PINGS):
        _allreduce_max(0, group)
        stamps.append(time.perf_counter())
    return _allreduce_max(float(np.min(np.subtract(stamps[2:], stamps[:-2]))) / 2, group)


def _bandwidth(sender: int, group: rd.ProcessSet) -> float:
    """Doubles the message until it takes long enough to time, so a slow link costs little."""

    def transfer(size: int) -> float:
        data = np.ones(size, np.uint8)
        _allreduce_max(0, group)
        start = time.perf_counter()
        broadcast_(data, sender, process_set=group)
        _allreduce_max(0, group)  # The sender is done before the receiver has it all.
        return _allreduce_max(time.perf_counter() - start, group)

    size = MIN_BYTES
    while True:
        seconds = transfer(size)
        # A second try tells a slow link from a rank that was kept waiting for a core.
        if seconds >= TRANSFER_SECONDS or size == MAX_BYTES:
            seconds = min(seconds, transfer(size))
        if seconds >= TRANSFER_SECONDS or size == MAX_BYTES:
            return 8 * size / seconds
        size *= 2


def _allreduce_max(value: float, group: rd.ProcessSet) -> float:
    return float(allreduce_(np.array([value], np.float64), op=rd.Max, process_set=group)[0])


if __name__ == "__main__":
    main([int(rank) for rank in sys.argv[1:]])

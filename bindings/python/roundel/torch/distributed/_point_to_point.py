"""A group's sends and receives, and the monitored barrier that is built on them."""

import collections
import threading
import time

import torch
from torch import Tensor

from roundel import _core
from roundel._core import RoundelInternalError
from roundel.torch.distributed import _calls as calls
from roundel.torch.distributed._calls import Call
from roundel.torch.distributed._group_ranks import GroupRanks
from roundel.torch.distributed._operations import Operation

# A program's tags are integers, so this one matches none of its messages.
_BARRIER_TAG = "monitored_barrier"
_FIRST_PROBE_SECONDS = 50e-6
_LONGEST_PROBE_SECONDS = 2e-3
Tag = int | str


class Receive(Operation):
    def __init__(self, call: Call, process_set: int, source: int) -> None:
        # The sender's rank in the group.
        self.source = source
        super().__init__(call, process_set)


class PointToPoint:
    """Numbers the messages, so that they match in order within one group, pair and tag."""

    def __init__(self, group: GroupRanks, process_set: int, group_name: str) -> None:
        self.process_set = process_set
        self._group, self._group_name = group, group_name
        self._counts: collections.Counter[tuple[int, int, Tag]] = collections.Counter()
        self._lock = threading.Lock()
        self._last_source = group.group_rank

    def send(self, tensor: Tensor, peer: int, tag: Tag) -> Operation:
        with self._lock:
            name = self._take_name(self._group.group_rank, peer, tag)
        return Operation(calls.send(tensor, self._group.ranks[peer], name), self.process_set)

    def receive(self, tensor: Tensor, peer: int | None, tag: Tag) -> Receive:
        """A `peer` of None stands for any member."""
        if peer is None and self._group.size == 1:
            raise ValueError("a group of one rank has nobody to receive from")
        if peer is None and self._group.size > 2:
            return _ReceiveFromAny(self, tensor, tag)
        peer = 1 - self._group.group_rank if peer is None else peer
        with self._lock:
            name = self._take_name(peer, self._group.group_rank, tag)
        return Receive(calls.receive(tensor, self._group.ranks[peer], name), self.process_set, peer)

    def claim_message(self, tag: Tag) -> tuple[int, int, str] | None:
        """Find a waiting message, and return its sender's group rank and rank, and its name.

        The search starts after the last sender, so that a busy one cannot starve the others.
        """
        ranks, own = self._group.ranks, self._group.group_rank
        with self._lock:
            for offset in range(1, len(ranks) + 1):
                peer = (self._last_source + offset) % len(ranks)
                if peer != own and _core.has_message(ranks[peer], self._next_name(peer, own, tag)):
                    self._last_source = peer
                    return peer, ranks[peer], self._take_name(peer, own, tag)
        return None

    def _next_name(self, sender: int, receiver: int, tag: Tag) -> str:
        ranks = self._group.ranks
        return (
            f"message {self._counts[sender, receiver, tag] + 1} from rank {ranks[sender]} to "
            f"{ranks[receiver]} with tag {tag} in group {self._group_name}"
        )

    def _take_name(self, sender: int, receiver: int, tag: Tag) -> str:
        for rank in sender, receiver:
            if not 0 <= rank < self._group.size:
                raise ValueError(f"a group of {self._group.size} has no rank {rank}")
        name = self._next_name(sender, receiver, tag)
        self._counts[sender, receiver, tag] += 1
        return name

    def monitored_barrier(self, seconds: float) -> None:
        """Every member reports to the first, which tells them all who came in time."""
        is_missing = torch.zeros(self._group.size, dtype=torch.bool, device="cpu")
        if self._group.group_rank == 0:
            self._collect_reports(is_missing, seconds)
        else:
            self._report(is_missing, seconds)
        if missing := [self._group.ranks[index] for index in is_missing.nonzero().view(-1)]:
            # Programs search for this wording, which is c10d's.
            raise RoundelInternalError(
                f"Rank{'s' * (len(missing) > 1)} {', '.join(map(str, missing))} failed to pass "
                f"monitoredBarrier in {1000 * seconds:.0f} ms"
            )

    def _collect_reports(self, is_missing: Tensor, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        peers = range(1, self._group.size)
        reports = [self.receive(is_missing.new_empty(0), peer, _BARRIER_TAG) for peer in peers]
        for peer, report in zip(peers, reports, strict=True):
            try:
                report.wait(max(deadline - time.monotonic(), 0))
            except RoundelInternalError:
                if not report.has_timed_out:
                    raise
                is_missing[peer] = True
        # A late member gets the answer too, and so learns that it was late.
        answers = [self.send(is_missing, peer, _BARRIER_TAG) for peer in peers]
        for peer, answer in zip(peers, answers, strict=True):
            if not is_missing[peer]:
                answer.wait(max(seconds, 1))

    def _report(self, is_missing: Tensor, seconds: float) -> None:
        self.send(is_missing.new_empty(0), 0, _BARRIER_TAG)
        answer = self.receive(is_missing, 0, _BARRIER_TAG)
        try:
            # The first member may come at the last moment, and then waits for the others.
            answer.wait(2 * seconds + 1)
        except RoundelInternalError:
            if not answer.has_timed_out:
                raise
            is_missing[0] = True


class _ReceiveFromAny(Receive):
    """Becomes an ordinary receive once a message is waiting.

    A thread probes for that, since the sender must not have to wait for this rank's `wait`.
    """

    def __init__(self, messages: PointToPoint, tensor: Tensor, tag: Tag) -> None:
        self._messages, self._tag = messages, tag
        self._is_done_probing = threading.Event()
        self._probing = threading.Lock()
        super().__init__(calls.receive(tensor, -1, ""), messages.process_set, -1)

    def _submit(self, call: Call) -> None:
        if not self._probe(call):
            threading.Thread(
                target=self._keep_probing, args=[call], name="roundel-probe", daemon=True
            ).start()

    def _keep_probing(self, call: Call) -> None:
        pause = _FIRST_PROBE_SECONDS
        while not self._probe(call):
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PROBE_SECONDS)

    def _probe(self, call: Call) -> bool:
        with self._probing:
            try:
                if not self.is_finished:
                    if (message := self._messages.claim_message(self._tag)) is None:
                        return False
                    self.source, self._root, name = message
                    super()._submit(call._replace(root=self._root, name=name))
                    _core.poll(self._handle)  # Starts it without waiting for a batch.
            except (RuntimeError, ValueError) as error:
                self._error, self.is_finished = error, True
            self._is_done_probing.set()
        return True

    def describe(self) -> str:
        return "a receive from any rank" if self.source < 0 else super().describe()

    def is_completed(self) -> bool:
        return self._is_done_probing.is_set() and super().is_completed()

    def cancel(self, error: Exception) -> None:
        with self._probing:
            if not self._is_done_probing.is_set():
                self._error, self.is_finished = error, True
                self._is_done_probing.set()
        super().cancel(error)

    def _finish(self, seconds: float) -> None:
        start = time.monotonic()
        if not self._is_done_probing.wait(min(seconds, threading.TIMEOUT_MAX)):
            raise TimeoutError
        super()._finish(seconds - (time.monotonic() - start))

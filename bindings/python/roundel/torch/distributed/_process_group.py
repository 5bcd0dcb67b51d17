"""The ProcessGroup that PyTorch calls. A method that releases name differently has each name."""

import collections
import datetime
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from roundel import _codes as codes
from roundel.torch._uncompiled import uncompiled
from roundel.torch.distributed import _calls as calls
from roundel.torch.distributed._calls import Call
from roundel.torch.distributed._group_ranks import GroupRanks
from roundel.torch.distributed._operations import Operation, run, unfinished
from roundel.torch.distributed._work import FINISHED, Work

Tensors: TypeAlias = list[Tensor]
# PyTorch's methods have overloads that no typed Python method could match.
_ProcessGroup: Any = dist.ProcessGroup
_SUM = dist.AllreduceOptions()


@uncompiled
class ProcessGroupRoundel(_ProcessGroup):  # type: ignore[misc]
    supports_coalescing = False
    supports_splitting = False

    def __init__(
        self,
        group: GroupRanks,
        process_set: int,
        timeout: datetime.timedelta,
        name: str,
        on_shutdown: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(group.group_rank, group.size)
        self._group, self._process_set, self._on_shutdown = group, process_set, on_shutdown
        self._seconds = timeout.total_seconds()
        self._name, self._description = name, "undefined"
        self._messages: collections.Counter[tuple[int, int, int]] = collections.Counter()
        self._before_batch: set[Operation] = set()

    def _launch(self, batch: Sequence[Call], result: Tensors, opts: Any) -> Work:
        is_blocking = not getattr(opts, "asyncOp", True)
        if is_blocking and len(batch) == 1:
            run(batch[0], self._process_set, self._seconds)
            return FINISHED
        work = Work([Operation(call, self._process_set) for call in batch], result, self._seconds)
        if is_blocking:
            work.wait()
        return work

    def _call_overload(self, method: str, *args: Any, **kwargs: Any) -> Work:
        """PyTorch turns a short form such as `broadcast(tensor, 0)` into the long form."""
        work: Work = getattr(_ProcessGroup, method)(self, *args, **kwargs)
        return work

    def allreduce(self, *args: Any, **kwargs: Any) -> Work:
        if len(args) == 2 and type(args[1]) is type(_SUM):
            return self.allreduce_coalesced(*args)
        return self._call_overload("allreduce", *args, **kwargs)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = _SUM) -> Work:
        op = opts.reduceOp
        return self._launch([calls.allreduce(tensor, op) for tensor in tensors], tensors, opts)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        call = calls.reduce(self._group, _only(tensors), opts.reduceOp, opts.rootRank)
        return self._launch([call], tensors, opts)

    def broadcast(self, *args: Any, **kwargs: Any) -> Work:
        if len(args) != 2 or isinstance(args[0], Tensor):
            return self._call_overload("broadcast", *args, **kwargs)
        tensors, opts = args
        call = calls.broadcast(self._group, _only(tensors), opts.rootRank)
        return self._launch([call], tensors, opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        call = calls.allgather(self._group, outputs[0], _only(inputs))
        return self._launch([call], outputs[0], opts)

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        pairs = zip(zip(*outputs, strict=True), inputs, strict=True)
        batch = [calls.allgather(self._group, *pair) for pair in pairs]
        return self._launch(batch, [tensor for each in outputs for tensor in each], opts)

    def all_gather_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self._launch([calls.allgather_single(self._group, output, source)], [output], opts)

    _allgather_base = all_gather_single

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        batch = [calls.allgather_single(self._group, *pair) for pair in pairs]
        return self._launch(batch, outputs, opts)

    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        parts = outputs[0] if outputs else []
        call = calls.gather(self._group, parts, _only(inputs), opts.rootRank)
        return self._launch([call], parts, opts)

    def gather_single(self, output: Tensor, source: Tensor, opts: Any) -> Work:
        if opts.rootRank != self._group.group_rank:
            return self.gather([], [source], opts)
        whole = output.detach().view(-1) if output.is_contiguous() else output.detach()
        return self.gather([list(self._group.split(whole))], [source], opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        parts = inputs[0] if inputs else []
        call = calls.scatter(self._group, _only(outputs), parts, opts.rootRank)
        return self._launch([call], outputs, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = _SUM) -> Work:
        call = calls.reduce_scatter(self._group, _only(outputs), inputs[0], opts.reduceOp)
        return self._launch([call], outputs, opts)

    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any = _SUM) -> Work:
        return self.reduce_scatter_single_coalesced([output], [source], opts)

    _reduce_scatter_base = reduce_scatter_single

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = _SUM
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        batch = [calls.reduce_scatter_single(self._group, *p, opts.reduceOp) for p in pairs]
        return self._launch(batch, outputs, opts)

    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._launch([calls.alltoall(self._group, outputs, inputs)], outputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        source: Tensor,
        rows_in: list[int],
        rows_out: list[int],
        opts: Any = None,
    ) -> Work:
        call = calls.alltoall_single(self._group, output, source, rows_in, rows_out)
        return self._launch([call], [output], opts)

    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> Work:
        has_own_timeout = opts is not None and opts.timeout > datetime.timedelta(0)
        return self._barrier(opts.timeout.total_seconds() if has_own_timeout else self._seconds)

    def monitored_barrier(self, timeout: datetime.timedelta, wait_all_ranks: bool = False) -> None:
        self._barrier(timeout.total_seconds()).wait()

    def _barrier(self, seconds: float) -> Work:
        """As in other backends, it also waits for earlier collectives and the current stream."""
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.current_stream().synchronize()
        earlier = [
            operation
            for operation in unfinished()
            if operation.process_set == self._process_set
            and operation.collective not in (codes.SEND, codes.RECEIVE)
        ]
        return Work([*earlier, Operation(calls.BARRIER, self._process_set)], [], seconds)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        name = self._next_message(self._group.group_rank, peer, tag)
        return self._launch(
            [calls.send(_only(tensors), self._group.ranks[peer], name)], tensors, None
        )

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        name = self._next_message(peer, self._group.group_rank, tag)
        call = calls.receive(_only(tensors), self._group.ranks[peer], name)
        return Work([Operation(call, self._process_set)], tensors, self._seconds, peer)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        if self._group.size != 2:
            raise NotImplementedError("Roundel cannot receive from any rank; say which with src=")
        return self.recv(tensors, 1 - self._group.group_rank, tag)

    def _next_message(self, sender: int, receiver: int, tag: int) -> str:
        """Name a message, so that messages match in order within one group and tag only."""
        ranks = self._group.ranks
        if not (0 <= sender < len(ranks) and 0 <= receiver < len(ranks)):
            raise ValueError(f"a group of {len(ranks)} has no rank {max(sender, receiver)}")
        self._messages[sender, receiver, tag] += 1
        return (
            f"message {self._messages[sender, receiver, tag]} from rank {ranks[sender]} to "
            f"{ranks[receiver]} with tag {tag} in group {self._name}"
        )

    def _start_coalescing(self, device: torch.device) -> None:
        """The runtime fuses operations itself, so a batch only needs one Work for them all."""
        self._before_batch = set(unfinished())

    def _end_coalescing(self, device: torch.device) -> Work:
        own = (o for o in unfinished() if o.process_set == self._process_set)
        return Work([o for o in own if o not in self._before_batch], [], self._seconds)

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._seconds = timeout.total_seconds()

    _set_default_timeout = set_timeout

    def shutdown(self) -> None:
        on_shutdown, self._on_shutdown = self._on_shutdown, None
        if on_shutdown is not None:
            on_shutdown()

    abort = shutdown

    # PyTorch keeps the following in a backend object per device. This group is its own backend.

    @property
    def _device_types(self) -> list[torch.device]:
        """Empty at first, or PyTorch would attach its flight recorder, which needs C++."""
        is_made = self in dist.distributed_c10d._world.pg_map
        return [torch.device("cpu"), torch.device("cuda")] if is_made else []

    def _get_backend(self, device: torch.device) -> "ProcessGroupRoundel":
        return self

    get_backend = _get_backend

    def getBackendName(self) -> str:
        return "roundel"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)


def _only(tensors: Tensors) -> Tensor:
    if len(tensors) != 1:
        raise ValueError(f"Roundel takes one tensor from each rank, not {len(tensors)}")
    return tensors[0]
